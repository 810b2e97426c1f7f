"""A trace: the graph, guards and side effects of one call, from which it can be replayed."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.base.descriptors import Array, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError, StateError
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.autograd.gradient import BackwardRecord, GradientSlot
from cudnnwrap.tensor.autograd.tape import Barrier
from cudnnwrap.tensor.impl import Stored
from cudnnwrap.tensor.jit.graph import TracedOps
from cudnnwrap.tensor.jit.guards.guard_set import UNEQUAL, GuardSet
from cudnnwrap.tensor.jit.guards.observer import Observer
from cudnnwrap.tensor.jit.sources import CONSTANTS, SourceKind
from cudnnwrap.tensor.jit.tracer import Tracer
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

_INTO_CALL = Barrier(
    "backward() inside a jitted function reached an argument that has a history outside it; "
    "pass its detach(), or compute it inside the function"
)
_OUT_OF_CALL = (
    Barrier(
        "backward() reached the result of a jitted function, which keeps no history; "
        "call backward() inside the function, or use the result's detach()"
    ),
    0,
)

OpsFactory = Callable[[Tracer, list[int], int], TracedOps]
"""`Tracer.ops`, or a cached form of it."""


def layout_of(value: Tensor | Array) -> TensorDescriptor:
    if isinstance(value, Tensor):
        return value._descriptor
    return dense(value.shape, DataType.of(value.dtype))


def is_data(leaf: object) -> bool:
    """Whether an argument is copied in at each call, rather than built into the plan."""
    return type(leaf) is Tensor or isinstance(leaf, np.ndarray)


def can_pass_through(leaf: object) -> bool:
    """Whether a traced function can be given this very argument, rather than a placeholder.

    Then `is` and `id` see what they would in the plain call.
    """
    return type(leaf) is not Tensor or (
        type(leaf._content) is Stored and leaf._grad_edge is None and leaf._variable is None
    )


class PlanResult(NamedTuple):
    """Marks where the plan's result `number` goes: into the returned value, or a gradient."""

    number: int
    grad_edge: tuple[Barrier, int] | None


class Trace:
    """One traced call of `function`, whose flattened arguments are `structure` and `leaves`."""

    def __init__(
        self,
        tracer: Tracer,
        function: Callable[..., Any],
        structure: tree.Structure,
        leaves: Sequence[Any],
        names: Sequence[str],
        make_ops: OpsFactory = Tracer.ops,
    ) -> None:
        returns: list[Any] = []
        returned = _call_with_tracer(tracer, function, structure, leaves, names)
        self._structure = tree.flatten(returned, returns)
        # The call's key holds the ids of these, which no other object may get while it is cached.
        self._static_arguments = [leaf for leaf in leaves if not is_data(leaf)]
        self.guards, self.has_own_guards = GuardSet([]), False
        self._observer = tracer.observer
        """Kept alive, so that it can resume for another shape."""
        self.side_effects: list[Callable[[], None]] = []
        """The function's writes to Python objects, which a replay repeats."""
        results: list[int] = []

        def as_result(tensor: Tensor) -> PlanResult:
            results.append(tracer.number_of(tensor))
            return PlanResult(len(results) - 1, _OUT_OF_CALL if tensor._grad_edge else None)

        self._returns = [
            as_result(x) if type(x) is Tensor else _constant_result(x) for x in returns
        ]
        self._prints = [(show, list(map(as_result, values))) for show, values in tracer.prints]
        self._note_gradients(tracer, as_result)
        self.written = list(tracer.assigned)
        """The variables that the call writes."""
        self.draws = tracer.draws()
        self.tensor_bytes = [x._descriptor.nbytes for x in _stored_tensors(leaves)]
        """Of each argument that was on the device."""
        roots = [*results, *map(tracer.initial, self.written), *tracer.assigned.values()]
        if tracer.observer:
            self._note_guards(tracer, tracer.observer)
        self.ops = make_ops(tracer, roots, len(results))
        self.inputs = [tracer.sources[number] for number in self.ops.inputs]
        tracer.gradients.clear()  # they are in a reference cycle with the traced tensors
        tracer.prints.clear()

    def _note_gradients(self, tracer: Tracer, as_result: Callable[[Tensor], PlanResult]) -> None:
        """Note the call's net effect on gradients, and on which ones a trainer has applied."""
        # The tracer works on a copy of each earlier `backward()` record. A replay meets other
        # records, and finds them through a real gradient that shares the original.
        real_gradient_of = dict(tracer.backward_copies.values())
        self._applied = [real for copy, real in real_gradient_of.items() if copy.applied]
        self._gradients: list[
            tuple[GradientSlot, PlanResult | None, list[GradientSlot | BackwardRecord]]
        ] = []
        """Each changed gradient, its new value, and its sources: those of another, or new ones."""
        for real, first, last in tracer.gradients.values():
            if last.tensor is not first:
                result = None if last.tensor is None else as_result(last.tensor)
                origins = [real_gradient_of.get(source, source) for source in last.sources]
                self._gradients.append((real, result, origins))

    def _note_guards(self, tracer: Tracer, observer: Observer) -> None:
        for real, first, _ in tracer.gradients.values():
            if first is None:
                observer.guard("which gradients exist", "{0}.tensor", real)
            else:
                observer.guard("which gradients exist", "{0}.signature()", real, differs=UNEQUAL)
        sources = tracer.sources
        conversions = [(array, sources[number].key) for number, array in tracer.arrays.items()]
        self.guards, self.has_own_guards, self.side_effects, input_arrays = observer.finish(
            conversions
        )
        for number, array in tracer.arrays.items():
            if id(array) in input_arrays:  # a replay reads the array itself, not the tracer's copy
                sources[number] = sources[number]._replace(key=None, value=array)

    def difference(self, earlier: "Trace") -> str | None:
        """What this call did that an earlier one did not."""
        if difference := self.ops.made_graph().difference(earlier.ops.made_graph()):
            return difference
        for now, then in zip(self.inputs, earlier.inputs):
            if now.kind in CONSTANTS and then.key not in (None, now.key):
                return f"{now.name} changed"
        if self._structure != earlier._structure:
            return "the structure of the result changed"
        for leaf, earlier_leaf in zip(self._returns, earlier._returns):
            if _comparable(leaf) != _comparable(earlier_leaf):
                return f"the returned {earlier_leaf!r} became {leaf!r}"
        return None

    def finish(self, results: Sequence[Tensor]) -> Any:
        """Leave the gradients as the plain call would have, and build what it returns."""
        if self._gradients or self._applied:
            self._update_gradients(results)
        for write in self.side_effects:
            write()
        for show, values in self._prints:
            show(*[results[x.number] for x in values])
        leaves: list[Any] = []
        for leaf in self._returns:
            if type(leaf) is PlanResult:
                results[leaf.number]._grad_edge = leaf.grad_edge
                leaves.append(results[leaf.number])
            else:
                leaves.append(leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
        return tree.rebuild(self._structure, iter(leaves)) if self._structure else leaves[0]

    def _update_gradients(self, results: Sequence[Tensor]) -> None:
        for gradient in self._applied:
            for source in gradient.sources:
                source.applied = True
                source.release()
        # Read all the sources first, since the loop below replaces some of them.
        sources = {
            origin: origin.sources
            if isinstance(origin, GradientSlot)
            else (BackwardRecord(origin.applied),)
            for origin in {origin for _, _, origins in self._gradients for origin in origins}
        }
        for gradient, result, origins in self._gradients:
            gradient.tensor = None if result is None else results[result.number]
            gradient.sources = tuple({s: None for origin in origins for s in sources[origin]})


def _call_with_tracer(
    tracer: Tracer,
    function: Callable[..., Any],
    structure: tree.Structure,
    leaves: Sequence[Any],
    names: Sequence[str],
) -> Any:
    """Call `function` with a traced tensor in place of each tensor or array among `leaves`."""
    tensors: dict[int, Tensor] = {}
    for position, (leaf, name) in enumerate(zip(leaves, names)):
        if is_data(leaf) and id(leaf) not in tensors:
            number = tracer.input(SourceKind.ARGUMENT, position, position, layout_of(leaf), name)
            if tracer.passes_through and type(leaf) is Tensor and can_pass_through(leaf):
                tracer.pass_through(leaf, number)
                tensors[id(leaf)] = leaf
                continue
            tensors[id(leaf)] = tensor = tracer.tensor(number)
            if type(leaf) is Tensor:
                tensor.name = leaf.name
                tensor._grad_edge = (_INTO_CALL, 0) if leaf._grad_edge else None
    given = [tensors.get(id(leaf), leaf) for leaf in leaves]
    arguments = args, kwargs = tree.rebuild(structure, iter(given))
    call = function
    if observer := tracer.observer:
        observer.start(function, structure, list(zip(given, names)))
        call = partial(observer.run, function)
    before = modes.tracer, modes.gradients, modes.autocast, modes.transforming
    choices = modes.algorithms, modes.outer_algorithms, modes.scope
    # Ctrl-C can skip an `__exit__`, such as that of the function's `no_grad`, so restore all modes.
    try:
        modes.tracer = tracer
        returned = call(*args, **kwargs)
    except BaseException:
        modes.tracer, modes.gradients, modes.autocast, modes.transforming = before
        modes.algorithms, modes.outer_algorithms, modes.scope = choices
        raise
    modes.tracer = before[0]
    after: list[Any] = []
    if tree.flatten(arguments, after) != structure or any(map(operator.is_not, after, given)):
        raise StateError(
            "a jitted function changed a list or dict among its arguments, which the caller "
            "would never see; return the new one"
        )
    return returned


def _stored_tensors(leaves: Sequence[Any]) -> Iterable[Tensor]:
    return {id(x): x for x in leaves if type(x) is Tensor and type(x._content) is Stored}.values()


def _constant_result(leaf: Any) -> Any:
    """A returned value other than a tensor, in a form that each replay can return again."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if not isinstance(leaf, (Variable, *tree.PLAIN)):
        raise ArgumentTypeError(
            "a jitted function returns tensors, arrays and plain values, in tuples, lists and "
            f"dicts; got {type(leaf).__name__}"
        )
    return leaf


def _comparable(leaf: Any) -> Hashable:
    """A key that is equal for two returned values only if they cannot be told apart."""
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, leaf.tobytes()
    return leaf if type(leaf) is PlanResult else tree.identity(leaf)
