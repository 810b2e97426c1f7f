"""A recording: the ops of one call, with the state that it read and wrote."""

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
from cudnnwrap.tensor.autograd.tape import Backward, Gradient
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
"""Those of an op's results, by the op and the layouts of its operands."""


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
    kind: SourceKind
    key: Hashable
    """Equal in two recordings if it is the same thing. None for an array that is read anew."""
    thing: Any
    name: str


class Tracer:
    """While it is open, variables and gradients change only here.

    Values are known by their numbers. With `layouts`, an op that has been met before is only noted,
    which costs less than running it; its nodes are made if the plan turns out to be a new one.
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
        """An op's function, options and operands, or None, what an input is, and its layout."""
        self.sources: dict[int, Source] = {}
        self.assigned: dict[Variable, int] = {}
        self.gradients: dict[Variable, tuple[Gradient, Tensor | None, Gradient]] = {}
        """For each variable: its real gradient, that as it was first recorded, and the copy."""
        self.stand_ins: dict[Backward, tuple[Backward, Gradient]] = {}
        """For each earlier `backward()`: its copy, and a real gradient that came from it."""
        self.arrays: dict[int, Array] = {}
        """The arrays themselves, of which the sources hold copies."""
        self.refusal: StateError | None = None
        """Why it could not do what the plain call does, in case the function catches that."""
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
        """Of all values so far."""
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
        thing: Any,
        layout: TensorDescriptor,
        name: Any = None,
    ) -> int:
        number = len(self._descriptors)
        # Two numbers or arrays that are equal now may differ in the next call.
        if kind is not SourceKind.NUMBER and kind is not SourceKind.ARRAY:
            number = self._inputs.setdefault((kind, key), number)
        if number == len(self._descriptors):
            self.steps.append((None, kind if kind in CONSTANTS else (kind, key), layout))
            self._descriptors.append(layout)
            self.sources[number] = Source(kind, key, thing, name or kind)
        return number

    def tensor(self, number: int) -> Tensor:
        return Tensor._make(self.context, self._descriptors[number], Traced(number, self))

    def number_of(self, value: TensorImpl) -> int:
        if type(data := value._content) is Traced:
            if data.tracer is not self:
                raise escaped()
            return data.number
        check_context(self.context, [value])
        if isinstance(data, Deferred):
            raise symbolic()
        assert not isinstance(data, Traced)
        scalar = data.storage.number
        if scalar is not None and not isinstance(scalar, complex):  # it may be only a part of one
            options = (("shape", value._descriptor.shape),)
            return self.apply(broadcast_to, [self.scalar(scalar, value.dtype)], options)[0]
        key = id(data.storage), data.offset, value._descriptor
        return self.input(SourceKind.TENSOR, key, value, value._descriptor, value.name)

    def initial(self, variable: Variable) -> int:
        if (number := self._inputs.get((SourceKind.VARIABLE, id(variable)))) is not None:
            return number
        check_context(self.context, [variable])
        if self.observer:
            self.observer.variable(variable, "a variable")
        return self.input(
            SourceKind.VARIABLE, id(variable), variable, variable._descriptor, variable.name
        )

    def value(self, variable: Variable) -> int:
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
            self.observer.converted(array)
        return number

    def gradient(self, variable: Variable, real: Gradient) -> Gradient:
        if variable not in self.gradients:
            if self.observer:
                self.observer.variable(variable, "a variable")
            first = None
            if real.tensor is not None:
                first = self.tensor(
                    self.input(SourceKind.GRADIENT, id(real), real, real.tensor._descriptor)
                )
            for source in real.sources:
                self.stand_ins.setdefault(source, (Backward(source.applied), real))
            sources = tuple([self.stand_ins[source][0] for source in real.sources])
            self.gradients[variable] = real, first, Gradient(first, sources, real.has_trainer)
        return self.gradients[variable][2]
