"""The Tracer: notes the ops of one call, with the variables and gradients that it used."""

import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import Array, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import StateError
from cudnnwrap.graph.node import Node, placeholder
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.ir.expr.promotion import Scalar, exactly
from cudnnwrap.tensor.autograd.gradient import BackwardRecord, GradientSlot
from cudnnwrap.tensor.context import TensorContext
from cudnnwrap.tensor.impl import (
    Deferred,
    Function,
    Options,
    TensorImpl,
    Traced,
    as_tuple,
    check_context,
    escaped,
    symbolic,
)
from cudnnwrap.tensor.jit.guards.observer import Observer
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

Layouts = Cache[list[TensorDescriptor]]
"""The shapes and types of an op's results, by the op and the descriptors of its operands."""


class SourceKind(enum.StrEnum):
    """Where a plan gets an input."""

    ARGUMENT = "an argument"
    GRADIENT = "a gradient"
    VARIABLE = "a Variable"
    NUMBER = "a Python number"
    ARRAY = "the values of a NumPy array or list"
    TENSOR = "a closed-over tensor"


CONSTANTS = SourceKind.NUMBER, SourceKind.ARRAY, SourceKind.TENSOR
"""A plan holds these itself, until it has seen them change."""


class Source(NamedTuple):
    """An input of a trace."""

    kind: SourceKind
    key: Hashable
    """Equal in two traces if the input is the same. None for an array that is read anew."""
    value: Any
    """The number, array, tensor, variable or gradient slot; of an argument, its position."""
    name: str


class Tracer:
    """Stands between a traced function and the device. Writes to variables stay in here.

    Each value has a number. With `layouts`, an op that has been seen before is only noted, and its
    nodes are not made unless the trace turns out to need a new plan.
    """

    def __init__(
        self,
        context: TensorContext,
        observer: Observer | None = None,
        layouts: Layouts | None = None,
    ) -> None:
        self.context, self.observer, self._layouts = context, observer, layouts
        self.is_lazy = layouts is not None
        self.steps: list[tuple[Any, Any, Any]] = []
        """For an op: (function, options, operands). For an input: (None, what it is, layout)."""
        self.sources: dict[int, Source] = {}
        self.assigned: dict[Variable, int] = {}
        """The number of the latest value of each variable that was written."""
        self.gradients: dict[Variable, tuple[GradientSlot, Tensor | None, GradientSlot]] = {}
        """For each variable: its real slot, its gradient on entry, and the trace's own slot."""
        self.backward_copies: dict[BackwardRecord, tuple[BackwardRecord, GradientSlot]] = {}
        """For each earlier `backward()`: the trace's own record, and a real slot that has it."""
        self.arrays: dict[int, Array] = {}
        """The arrays themselves, of which the sources hold copies."""
        self.read_error: StateError | None = None
        """The error from reading a traced value, kept in case the function catches it."""
        self._descriptors: list[TensorDescriptor] = []
        self._inputs: dict[tuple[SourceKind, Hashable], int] = {}
        self._nodes: list[Node] = []
        self._steps_made = 0

    def apply(self, function: Function, operands: Sequence[int], options: Options) -> range:
        """The numbers of an op's results."""
        descriptors, step = self._descriptors, (function, options, tuple(operands))
        key = function, options, *[descriptors[number] for number in operands]
        if (layouts := self._layouts.find(key) if self._layouts else None) is None:
            self.nodes()
            layouts = [dense(node.shape, node.dtype) for node in self._make(*step)]
            if self._layouts:
                self._layouts.put(key, layouts)
        self.steps.append(step)
        descriptors += layouts
        return range(len(descriptors) - len(layouts), len(descriptors))

    def nodes(self) -> list[Node]:
        """The nodes of all values so far, by number."""
        for step in self.steps[self._steps_made :]:
            self._make(*step)
        return self._nodes

    def _make(self, function: Function | None, options: Any, operands: Any) -> Sequence[Node]:
        if function is None:
            made: Sequence[Node] = [placeholder(operands)]
        else:
            made = as_tuple(function(*[self._nodes[x] for x in operands], **dict(options)))
        self._nodes += made
        self._steps_made += 1
        return made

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
        if kind is not SourceKind.NUMBER and kind is not SourceKind.ARRAY:
            number = self._inputs.setdefault((kind, key), number)
        if number == len(self._descriptors):
            self.steps.append((None, kind if kind in CONSTANTS else (kind, key), layout))
            self._descriptors.append(layout)
            self.sources[number] = Source(kind, key, value, name or kind)
        return number

    def tensor(self, number: int) -> Tensor:
        return Tensor._make(self.context, self._descriptors[number], Traced(number, self))

    def number_of(self, value: TensorImpl) -> int:
        """A tensor from outside the trace becomes an input."""
        if type(data := value._content) is Traced:
            if data.tracer is not self:
                raise escaped()
            return data.number
        check_context(self.context, [value])
        if isinstance(data, Deferred):
            raise symbolic()
        assert not isinstance(data, Traced)
        scalar = data.storage.number
        # Of a complex number, the tensor may be a view of only one part.
        if scalar is not None and not isinstance(scalar, complex):
            options = (("shape", value._descriptor.shape),)
            return self.apply(broadcast_to, [self.scalar(scalar, value.dtype)], options)[0]
        key = id(data.storage), data.offset, value._descriptor
        return self.input(SourceKind.TENSOR, key, value, value._descriptor, value.name)

    def initial(self, variable: Variable) -> int:
        """The number of the value that a variable had when the call began."""
        if (number := self._inputs.get((SourceKind.VARIABLE, id(variable)))) is not None:
            return number
        check_context(self.context, [variable])
        if self.observer:
            self.observer.guard_variable(variable, "a variable")
        return self.input(
            SourceKind.VARIABLE, id(variable), variable, variable._descriptor, variable.name
        )

    def value(self, variable: Variable) -> int:
        """The number of a variable's latest value."""
        return self.assigned[variable] if variable in self.assigned else self.initial(variable)

    def scalar(self, value: Scalar, dtype: DataType) -> int:
        value = exactly(value, dtype)
        return self.input(SourceKind.NUMBER, repr(value), value, dense((), dtype))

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
