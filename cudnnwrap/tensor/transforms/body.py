"""Traces the function that `vmap`, `scan`, `cond` or `checkpoint` is given, into a `Subgraph`.

The transform is then one op, whose operands are its arguments and all else that the function used.
The op is differentiated as a graph, so what the tape knows goes into that graph: where a history
was cut, and which values have a derivative from `custom_op`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from cudnnwrap.base.descriptors import Array, Shape, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError, Error, StateError
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Cotangents, Node, NoDerivativeError
from cudnnwrap.graph.scope import Scope
from cudnnwrap.graph.subgraph import Subgraph, SubgraphOp
from cudnnwrap.ir.expr.promotion import NUMBERS, Scalar
from cudnnwrap.tensor import tree, undo
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.call import call
from cudnnwrap.tensor.context import TensorContext
from cudnnwrap.tensor.impl import Function, Options, Traced, check_context
from cudnnwrap.tensor.modes import modes, setting
from cudnnwrap.tensor.tensor import Tensor, as_scalar, as_tensor
from cudnnwrap.tensor.variable import Variable

T = TypeVar("T")

_CUSTOM_ORDERS = 3
"""The derivative of a `custom_op` may use the op itself, so it is traced only to this order."""


def require_function(function: object, transform: str) -> None:
    if not callable(function):
        raise ArgumentTypeError(f"{transform} takes a function or a layer; got {function!r:.80}")


class BodyTracer:
    """Takes the place of `modes.tracer` while a body runs. Its values are numbered as they come.

    Args:
        context: of the handler.
        name: the transform's, for errors.
        custom_orders: to which order the derivatives of `custom_op`s are traced.
    """

    def __init__(self, context: TensorContext, name: str, custom_orders: int | None = None) -> None:
        self.context, self.name = context, name
        self._outer, self._keeps_history = modes.tracer, modes.gradients
        inherited = getattr(self._outer, "_custom_orders", _CUSTOM_ORDERS)
        self._custom_orders: int = inherited if custom_orders is None else custom_orders
        self._serial = tape.next_serial()
        self._descriptors: list[TensorDescriptor] = []
        self._types: set[DataType] = set()
        """Those of its values and of inner bodies' values. A trainer looks for float16."""
        self._ops: list[tuple[SubgraphOp, range]] = []
        """Each with the numbers of its results."""
        self._scopes: dict[range, Scope | None] = {}
        """Of each op, by its results."""
        self.arguments: list[int] = []
        """The numbers of the values that `argument` has made."""
        self.captured: dict[int, Tensor] = {}
        """By number, the values from outside that the body uses."""
        self.variables: dict[Variable, int] = {}
        """The number of the value that each variable had at the start."""
        self.assigned: dict[Variable, int] = {}
        """The number of the latest value of each variable that was written."""
        self.increments: dict[int, int] = {}
        """As a `Tracer`'s. A body's draws are not counted, since it may run any number of times."""
        self._to_undo: set[Variable] = set()
        """The variables that a trainer must restore if it skips its step."""
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        """By id, what `number_of` has given. The tensor is kept so that the id stays its own."""

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        require_function(function, self.name)
        return setting("tracer", self)(function)(*args, **kwargs)

    def tensors(self, values: Iterable[Any]) -> list[Tensor]:
        """Arrays and numbers as tensors of this body, and variables as their latest values."""
        with setting("tracer", self):
            return [as_tensor(x, self.context) for x in values]

    def numbers(self, values: Iterable[Any]) -> list[int]:
        return list(map(self.number_of, self.tensors(values)))

    def argument(self, shape: Shape, dtype: DataType, has_history: bool = True) -> Tensor:
        """A new input. Any history that it has lies outside the body, out of the tape's reach."""
        self.arguments.append(self._new_value(dense(shape, dtype)))
        argument = self.tensor(self.arguments[-1])
        if has_history and dtype.is_inexact:
            reason = (
                f"within {self.name}, backward() and cw.gradients cannot go back through an "
                "argument or a carry; use cw.grad, or that value's detach()"
            )
            argument._grad_edge = tape.Barrier(reason), 0
        return argument

    def subgraph(self, inputs: Sequence[int], outputs: Sequence[int]) -> Subgraph:
        """The ops that lead from `inputs`, which include all of `captured`, to `outputs`."""
        needed, ops = set(outputs), []
        for op, results in reversed(self._ops):
            if not needed.isdisjoint(results):
                needed.update(op[2])
                ops.append((op, results))
        ops.reverse()
        order = [*inputs, *(number for _, results in ops for number in results)]
        renumbered = {old: new for new, old in enumerate(order)}.__getitem__
        return Subgraph(
            tuple([(f, options, tuple(map(renumbered, xs))) for (f, options, xs), _ in ops]),
            tuple(map(renumbered, outputs)),
            tuple([self._scopes[results] for _, results in ops]),
        )

    def call(
        self,
        function: Function,
        operands: Sequence[Tensor | int],
        returned: Sequence[Tensor],
        written: Sequence[Variable],
        **options: Any,
    ) -> list[Tensor]:
        """Runs the transform's op, and gives its first results. The rest go to variables.

        Args:
            function: the op, as a function of nodes.
            operands: tensors from outside, or the numbers of captured values.
            returned: what the body gave for the first results; for a cond, each branch in turn.
            written: the variables that take the op's last results.
            **options: for `function`.
        """
        reached = self._reached_from(self.numbers(returned))
        with self.context.lock:  # another thread may have drawn or written since the trace read
            self.captured.update({self.initial(x): x._current() for x in written})
            # A variable that no derivative reaches gets no gradient, rather than one of zeros.
            captured = {
                number: x if number in reached else _without_history(x)
                for number, x in self.captured.items()
            }
            tensors = [captured[x] if isinstance(x, int) else x for x in operands]
            results = call(Tensor, self.context, function, tensors, tuple(options.items()))
            count = len(results) - len(written)
            # The body took snapshots, perhaps in an autocast of its own, so they are needed.
            with setting("autocast", DataType.FLOAT16):
                earlier = undo.values(x for x in written if x in self._to_undo)
            for variable, value in zip(written, results[count:]):
                variable.assign(value)
        self._types.update(descriptor.dtype for descriptor in self._descriptors)
        if isinstance(self._outer, BodyTracer):
            self._outer._types |= self._types
        if edge := next((y._grad_edge for y in results if y._grad_edge), None):
            edge[0].inner_types = self._types
        # A result keeps its history only if the body gave it one.
        kept = {at % count for at, y in enumerate(returned) if y._grad_edge}
        results = [y if at in kept else _without_history(y) for at, y in enumerate(results[:count])]
        return undo.note(results, earlier)

    def _reached_from(self, numbers: Iterable[int]) -> set[int]:
        """The values that a derivative of these can flow to."""
        reached = set(numbers)
        for (function, _, operands), made in reversed(self._ops):
            if any(n in reached and self._descriptors[n].dtype.is_inexact for n in made):
                reached.update(operands[1:] if function in _NEW_DERIVATIVES else operands)
        return reached

    # What follows is what ops and variables ask of any tracer.

    def refuse_reading(self) -> StateError:
        return StateError(
            f"a tensor's value cannot be read within {self.name}, which traces its function; "
            "return the tensor and read it outside, and use cw.where or cw.cond for `if`"
        )

    def apply(self, function: Function, operands: Sequence[int], options: Options) -> range:
        layouts = [self._descriptors[number] for number in operands]
        start = len(self._descriptors)
        self._descriptors += self.context.layouts.of(function, options, layouts)
        results = range(start, len(self._descriptors))
        self._ops.append(((function, options, tuple(operands)), results))
        self._scopes[results] = modes.scope
        return results

    def tensor(self, number: int) -> Tensor:
        return Tensor._make(self.context, self._descriptors[number], Traced(number, self))

    def number_of(self, x: Tensor) -> int:
        if (known := self._numbers.get(id(x))) is None:
            known = self._numbers[id(x)] = self._with_derivative(x), x
        return known[0]

    def value(self, variable: Variable) -> int:
        return self.assigned[variable] if variable in self.assigned else self.initial(variable)

    def initial(self, variable: Variable) -> int:
        if variable not in self.variables:
            self.variables[variable] = self._capture(self._outside(variable._current))
        return self.variables[variable]

    def scalar(self, value: Scalar, dtype: DataType) -> int:
        return self._capture(self._outside(as_scalar, value, self.context, dtype))

    def array(self, array: Array) -> int:
        return self._capture(self._outside(as_tensor, array, self.context))

    def gradient(self, variable: Variable, real: object) -> NoReturn:
        raise StateError(
            f"backward() and .grad cannot be used within {self.name}; use cw.grad or cw.gradients"
        )

    def _new_value(self, descriptor: TensorDescriptor) -> int:
        self._descriptors.append(descriptor)
        return len(self._descriptors) - 1

    def _outside(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        with setting("tracer", self._outer), setting("gradients", self._keeps_history):
            return function(*args)

    def _capture(self, x: Tensor) -> int:
        check_context(self.context, [x])
        number = self._new_value(dense(x.shape, x.dtype))
        self.captured[number] = x
        return number

    def _with_derivative(self, x: Tensor) -> int:
        """The number of x's value, whose derivative in the graph is the one that the tape gives."""
        entry, output = x._grad_edge or (None, 0)
        if type(entry) is tape.TapeEntry and entry.serial > self._serial and entry.recipe:
            if entry.recipe[0] is tape.identity:  # a mark by `grad` or by `undo.note`
                self._to_undo.update(x.variable for x in getattr(entry.pullback, "earlier", ()))
                return self.number_of(entry.inputs[0])
            if entry.recipe[1] is None:  # only a `custom_op` has no options
                return self._custom(x, entry, output)
        content = x._content
        is_own = type(content) is Traced and content.tracer is self
        number: int = content.number if is_own else self._capture(x)  # type: ignore[union-attr]
        if is_own and isinstance(entry, Variable) and entry in self.assigned:
            # No derivative flows through a write, so a later read leads to the variable itself.
            return self.apply(_in_place_of, [number, self.initial(entry)], ())[0]
        if is_own and entry is None and x.dtype.is_inexact:  # as after `detach` or in `no_grad`
            return self.apply(Node.detach, [number], ())[0]
        return number

    def _custom(self, x: Tensor, entry: tape.TapeEntry, output: int) -> int:
        """The number of one result of a `custom_op`."""
        inputs = [each for each in entry.inputs if each._grad_edge]
        rule: Subgraph | str
        try:
            # A backward pass is usually outside the autocast of its forward pass.
            with setting("tracer", self), setting("gradients", True), setting("autocast", None):
                rule, captured = self._rule(x, entry, output)
        except Exception as error:  # it is raised only if the derivative is taken
            reason = error if isinstance(error, Error) else repr(error)
            rule, captured = f"in the derivative of a custom_op: {reason}", []
        operands = list(map(self.number_of, [x.detach(), *inputs, *captured]))
        return self.apply(_with_rule, operands, (("rule", rule), ("count", len(inputs))))[0]

    def _rule(self, x: Tensor, entry: tape.TapeEntry, output: int) -> tuple[Subgraph, list[Tensor]]:
        """A `custom_op`'s derivative, as a function of x's cotangent and of the listed tensors."""
        if not self._custom_orders:
            raise StateError(f"within {self.name}, it goes only up to order {_CUSTOM_ORDERS}")
        tracer = BodyTracer(self.context, self.name, self._custom_orders - 1)
        g = tracer.argument(x.shape, x.dtype)
        given = [g if number == output else None for number in range(entry.outputs)]
        wanted = tuple(each._grad_edge is not None for each in entry.inputs)
        results = tracer.numbers(tracer.run(entry.pullback, entry.inputs, given, wanted))
        if tracer.assigned:
            raise StateError(
                f"within {self.name}, it cannot write to a variable or draw random numbers; "
                "draw them outside the op, and pass them in"
            )
        inputs = [*tracer.arguments, *tracer.captured]
        return tracer.subgraph(inputs, results), list(tracer.captured.values())


def _without_history(x: Tensor) -> Tensor:
    if x._grad_edge is None:
        return x
    result = x.detach()
    result._variable, result._versions = x._variable, x._versions
    return result


def _in_place_of(value: Node, original: Node) -> Node:
    return with_derivative(value, [original], lambda g: [g])


def _with_rule(value: Node, *operands: Node, rule: Subgraph | str, count: int) -> Node:
    """`value`, whose derivative by the first `count` operands is `rule`, on the other operands.

    A `rule` that is text says why there is no derivative.
    """

    def cotangents(g: Node) -> Cotangents:
        if isinstance(rule, str):
            raise NoDerivativeError(rule)
        return [*rule(g, *operands[count:]), *[None] * (len(operands) - count)]

    return with_derivative(value, operands, cotangents)


_NEW_DERIVATIVES = Node.detach, _in_place_of, _with_rule
"""Each gives the value of its first operand, and no derivative by that."""


class Nest(NamedTuple):
    """Nested values, split into the leaves that take part in an op, and all the rest."""

    structure: tree.Structure
    leaves: list[Any]
    positions: list[int]
    """Of the leaves that take part."""

    @classmethod
    def of(cls, nested: Any, kinds: Any = (Tensor, np.ndarray, *NUMBERS)) -> "Nest":
        leaves: list[Any] = []
        structure = tree.flatten(nested, leaves)
        return cls(structure, leaves, [at for at, x in enumerate(leaves) if isinstance(x, kinds)])

    @property
    def values(self) -> list[Any]:
        return [self.leaves[at] for at in self.positions]

    def paths(self, name: str) -> list[str]:
        """An expression for each of the `values`, for a message."""
        paths = list(tree.paths(self.structure, name))
        return [paths[at] for at in self.positions]

    def with_values(self, values: Iterable[Any]) -> Any:
        leaves = dict(enumerate(self.leaves)) | dict(zip(self.positions, values, strict=True))
        return tree.rebuild(self.structure, iter(leaves.values()))

    def matches(self, other: "Nest") -> bool:
        """Whether only the `values` differ."""
        return (self.structure, self.positions) == (other.structure, other.positions) and all(
            at in self.positions or tree.same(*pair)
            for at, pair in enumerate(zip(self.leaves, other.leaves))
        )
