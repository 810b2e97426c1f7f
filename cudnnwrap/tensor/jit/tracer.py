"""The Tracer: notes the ops of one call, with the variables and gradients that it used."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Array, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import StateError
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.graph.scope import Scope
from cudnnwrap.ir.expr.promotion import Scalar, exactly
from cudnnwrap.tensor.autograd.gradient import BackwardRecord, GradientSlot
from cudnnwrap.tensor.context import TensorContext
from cudnnwrap.tensor.impl import (
    Deferred,
    Function,
    Options,
    TensorImpl,
    Traced,
    check_context,
    escaped_tensor_error,
    symbolic_tensor_error,
)
from cudnnwrap.tensor.jit.graph import TracedGraph, TracedOps, TraceEntry, all_nodes, nodes_of
from cudnnwrap.tensor.jit.guards.observer import Observer
from cudnnwrap.tensor.jit.sources import CONSTANTS, Source, SourceKind
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.result_layouts import ResultLayouts
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

# A member of an enum is slow to look up.
_NUMBER, _ARRAY, _VARIABLE = SourceKind.NUMBER, SourceKind.ARRAY, SourceKind.VARIABLE
_known_closures = weakref.WeakSet[Any]()


def _has_new_closure(options: Options) -> bool:
    """Whether they are those of `cw.update`, with a closure that no trace has met before."""
    if not options or options[0][0] != "formula":
        return False
    parts = [formula := options[0][1], *dict(getattr(formula, "options", ())).values()]
    closures = [x for x in (*parts, getattr(formula, "formula", None)) if _is_closure(x)]
    is_new = not _known_closures.issuperset(closures)
    _known_closures.update(closures)
    return is_new


def _is_closure(value: Any) -> bool:
    return type(value) is FunctionType and value.__closure__ is not None


class Tracer:
    """Stands between a traced function and the device. Writes to variables stay in here.

    Args:
        context: of the handler.
        observer: builds guards, if the trace is to be replayed.
        layouts: with it, ops are only noted, and no nodes are made.
        expected: what an earlier call did. While this one does the same, nothing is looked up.
    """

    def __init__(
        self,
        context: TensorContext,
        observer: Observer | None = None,
        layouts: ResultLayouts | None = None,
        expected: TracedOps | None = None,
    ) -> None:
        self.context, self.observer, self._result_layouts = context, observer, layouts
        self.passes_through = layouts is not None and observer is None
        """Whether the function may get its very arguments. A trace to replay must tell them from
        the tensors that it closes over."""
        self.sources: dict[int, Source] = {}
        self.assigned: dict[Variable, int] = {}
        """The number of the latest value of each variable that was written."""
        self.increments: dict[int, int] = {}
        """For each value that a random draw has given the counter, the number of the one before."""
        self.gradients: dict[Variable, tuple[GradientSlot, Tensor | None, GradientSlot]] = {}
        """For each variable: its real slot, its gradient on entry, and the trace's own slot."""
        self.backward_copies: dict[BackwardRecord, tuple[BackwardRecord, GradientSlot]] = {}
        """For each earlier `backward()`: the trace's own record, and a real slot that has it."""
        self.arrays: dict[int, Array] = {}
        """The arrays themselves, of which the sources hold copies."""
        self.prints: list[tuple[Callable[..., None], list[Tensor]]] = []
        """For each `debug_print`: a function that prints, and the tensors to call it with."""
        self.read_error: StateError | None = None
        """The error from reading a traced value, kept in case the function catches it."""
        self._entries: list[TraceEntry] = []
        self._scopes: list[Scope | None] = []
        self._layouts: list[Sequence[TensorDescriptor]] = []
        """Of the values of each entry."""
        self._descriptors: list[TensorDescriptor] = []
        """Of each value, by its number."""
        self._inputs: dict[tuple[SourceKind, Hashable], int] = {}
        self._variables: dict[int, int] = {}
        """By id, the number of each variable's first value."""
        self._arguments: dict[Hashable, int] = {}
        """The numbers of the arguments that the function got as they are."""
        self._nodes: list[Node] = []
        self.expected = expected
        self._upcoming = zip(expected.entries, expected.layouts) if expected else None
        """The rest of the expected entries. None once the call has done something else."""

    def apply(self, function: Function, operands: Sequence[int], options: Options) -> range:
        """The numbers of an op's results."""
        start = self._add((function, options, tuple(operands)))
        return range(start, len(self._descriptors))

    def _add(self, entry: TraceEntry) -> int:
        """Returns the number of the entry's first value."""
        layouts: Any = None
        if self._upcoming:
            expected, layouts = next(self._upcoming, (None, None))
            if entry != expected:
                layouts = self._upcoming = None
        if layouts is None:
            layouts = self._layouts_of(entry)
        self._entries.append(entry)
        self._scopes.append(modes.scope)
        self._layouts.append(layouts)
        start = len(self._descriptors)
        self._descriptors += layouts
        return start

    def _layouts_of(self, entry: TraceEntry) -> Sequence[TensorDescriptor]:
        function, options, operands = entry
        if function and _has_new_closure(options) and self._result_layouts:
            # By the call's end it may close over other values, as one that a loop makes does.
            self._nodes = all_nodes(self._entries, self._scopes)
            self._result_layouts = None
        if self._result_layouts is None:
            made = nodes_of(entry, self._nodes, modes.scope)
            self._nodes += made
            return [dense(x.shape, x.dtype) for x in made] if function else [operands]
        if function is None:
            return [operands]
        return self._result_layouts.of(function, options, [self._descriptors[x] for x in operands])

    def ops(self, roots: list[int], results: int) -> TracedOps:
        """What the call has done: the expected ops themselves, if it has done just that."""
        expected = self.expected
        is_complete = expected and self._upcoming and len(self._entries) == len(expected.entries)
        if expected and is_complete and (roots, results) == (expected.roots, expected.results):
            return expected
        keep_alive = [x.value for x in self.sources.values() if x.kind not in CONSTANTS]
        ops = TracedOps(self._entries, self._scopes, self._layouts, roots, results, keep_alive)
        if self._result_layouts is None:
            ops.graph = TracedGraph(ops, self._nodes)
        return ops

    def input(
        self,
        kind: SourceKind,
        key: Hashable,
        value: Any,
        layout: TensorDescriptor,
        name: Any = None,
    ) -> int:
        """The number of an input, which is new unless `kind` and `key` were seen before."""
        number = len(self._descriptors)
        # Two numbers or arrays that are equal now may differ in the next call.
        if kind is not _NUMBER and kind is not _ARRAY:
            number = self._inputs.setdefault((kind, key), number)
        if number == len(self._descriptors):
            self._add((None, (kind, None if kind in CONSTANTS else key), layout))
            self.sources[number] = Source(kind, key, value, name or kind)
        return number

    def pass_through(self, argument: Tensor, number: int) -> None:
        """From now on the argument itself, or its `detach()`, stands for the input `number`."""
        self._arguments[id(argument)] = number
        self._arguments.setdefault((argument._content, argument._descriptor), number)

    def refuse_reading(self) -> StateError:
        self.read_error = StateError(
            "a tensor's value cannot be read while jit records, since later calls would not "
            "read it again; return the tensor and read it outside, and use cw.where for `if`, or "
            "cw.debug_print to see it. For a hook under fit, evaluate or predict, pass jit=False"
        )
        return self.read_error

    def tensor(self, number: int) -> Tensor:
        return Tensor._make(self.context, self._descriptors[number], Traced(number, self))

    def number_of(self, value: TensorImpl) -> int:
        """A tensor from outside the trace becomes an input."""
        if type(data := value._content) is Traced:
            if data.tracer is not self:
                raise escaped_tensor_error()
            return data.number
        if (number := self._arguments.get(id(value))) is not None:
            return number
        check_context(self.context, [value])
        if isinstance(data, Deferred):
            raise symbolic_tensor_error()
        assert not isinstance(data, Traced)
        if (number := self._arguments.get((data, value._descriptor))) is not None:
            return number
        scalar = data.storage.number
        # Of a complex number, the tensor may be a view of only one part.
        if scalar is not None and not isinstance(scalar, complex):
            options = (("shape", value._descriptor.shape),)
            return self.apply(broadcast_to, [self.scalar(scalar, value.dtype)], options)[0]
        key = id(data.storage), data.offset, value._descriptor
        return self.input(SourceKind.TENSOR, key, value, value._descriptor, value.name)

    def initial(self, variable: Variable) -> int:
        """The number of the value that a variable had when the call began."""
        # Most inputs are variables, so this is `input` with nothing that they do not need.
        if (number := self._variables.get(key := id(variable))) is not None:
            return number
        if variable._context is not self.context:
            check_context(self.context, [variable])
        if self.observer:
            self.observer.guard_variable(variable, "a variable")
        number = self._variables[key] = self._add((None, (_VARIABLE, key), variable._descriptor))
        self.sources[number] = Source(_VARIABLE, key, variable, variable.name or _VARIABLE)
        return number

    def value(self, variable: Variable) -> int:
        """The number of a variable's latest value."""
        return self.assigned[variable] if variable in self.assigned else self.initial(variable)

    def draws(self) -> int | None:
        """How many random draws the call made, if it did and nothing else wrote their counter."""
        counter = self.context.random_state.get("counter")
        if counter not in self.assigned:
            return None
        count, number = 0, self.assigned[counter]
        while number in self.increments:
            count, number = count + 1, self.increments[number]
        return count if number == self.initial(counter) else None

    def scalar(self, value: Scalar, dtype: DataType) -> int:
        value = exactly(value, dtype)
        return self.input(_NUMBER, repr(value), value, dense((), dtype))

    def array(self, array: Array) -> int:
        elements, layout = array.tobytes(), dense(array.shape, DataType.of(array.dtype))
        copy = np.frombuffer(elements, array.dtype).reshape(array.shape)
        number = self.input(SourceKind.ARRAY, elements, copy, layout)
        if self.observer:
            self.arrays[number] = array
            self.observer.note_conversion(array)
        return number

    def gradient(self, variable: Variable, real: GradientSlot) -> GradientSlot:
        """The slot that stands for a variable's `real` one during the trace."""
        if variable not in self.gradients:
            if self.observer:
                self.observer.guard_variable(variable, "a variable")
            first = None
            if real.tensor is not None:
                first = self.tensor(
                    self.input(SourceKind.GRADIENT, id(real), real, real.tensor._descriptor)
                )
            for source in real.sources:
                self.backward_copies.setdefault(source, (BackwardRecord(source.applied), real))
            sources = tuple([self.backward_copies[source][0] for source in real.sources])
            self.gradients[variable] = real, first, GradientSlot(first, sources, real.has_trainer)
        return self.gradients[variable][2]
