"""A recording: the graph of one call, with the state that it read and wrote."""

import enum
import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple

from cudnnwrap.core.descriptors import Array, TensorDescriptor, dense
from cudnnwrap.core.enums import DataType
from cudnnwrap.graph.node import Node, placeholder
from cudnnwrap.graph.ops.elementwise import constant
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.tensor.jit.guards import same_array
from cudnnwrap.tensor.jit.observer import Observer, owner_of
from cudnnwrap.tensor.session import Session
from cudnnwrap.tensor.tape import Backward, Gradient
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.value import Deferred, Recorded, Value, check_session, escaped, symbolic
from cudnnwrap.tensor.variable import Variable


class Kind(enum.Enum):
    """Where a plan gets an input. The first three are copied in at every call."""

    ARGUMENT = "an argument"
    GRADIENT = "a gradient"
    LIVE_ARRAY = "a closed-over NumPy array"
    VARIABLE = "a Variable"
    TENSOR = "a closed-over tensor"
    ARRAY = "the values of a NumPy array or list"


class Source(NamedTuple):
    kind: Kind
    key: Hashable
    """Equal in two recordings if one plan can serve both."""
    thing: Any
    name: str


class Recording:
    """While it is open, variables and gradients change only here."""

    def __init__(self, session: Session, observer: Observer) -> None:
        self.session, self._observer = session, observer
        self.sources: dict[Node, Source] = {}
        self.assigned: dict[Variable, Node] = {}
        self.gradients: dict[Variable, tuple[Gradient, Tensor | None, Gradient]] = {}
        """For each variable: its real gradient, that as it was first recorded, and the copy."""
        self.stand_ins: dict[Backward, tuple[Backward, Gradient]] = {}
        """For each earlier `backward()`: its copy, and a real gradient that came from it."""
        self.fixed_an_array = False
        """Whether an array's values were built in, so that a change must record again."""
        self._nodes: dict[tuple[Kind, Hashable], Node] = {}
        self._live: list[tuple[Array, Array]] = []

    def input(
        self,
        kind: Kind,
        key: Hashable,
        thing: Any,
        descriptor: TensorDescriptor,
        name: str | None = None,
    ) -> Node:
        if (kind, key) not in self._nodes:
            node = self._nodes[kind, key] = placeholder(descriptor)
            self.sources[node] = Source(kind, key, thing, name or kind.value)
        return self._nodes[kind, key]

    def tensor(self, node: Node) -> Tensor:
        return Tensor.make(self.session, node.descriptor, Recorded(node, self))

    def node_of(self, value: Value) -> Node:
        check_session(self.session, [value])
        if isinstance(value.data, Recorded):
            if value.data.recording is not self:
                raise escaped()
            return value.data.node
        if isinstance(value.data, Deferred):
            raise symbolic()
        number = value.data.storage.number
        if number is not None and not isinstance(number, complex):  # it may be only a part of one
            return broadcast_to(constant(number, value.dtype), value.descriptor.shape)
        key = id(value.data.storage), value.data.offset, value.descriptor
        return self.input(Kind.TENSOR, key, value, value.descriptor, value.name)

    def initial(self, variable: Variable) -> Node:
        check_session(self.session, [variable])
        self._observer.variable(variable, "a variable")
        return self.input(Kind.VARIABLE, id(variable), variable, variable.descriptor, variable.name)

    def value(self, variable: Variable) -> Node:
        return self.assigned[variable] if variable in self.assigned else self.initial(variable)

    def array(self, array: Array) -> Node:
        descriptor = dense(array.shape, DataType.of(array.dtype))
        now = array.copy()
        if owner_of(array) in map(owner_of, self._observer.arrays.values()):
            self._live.append((array, now))
            return self.input(Kind.LIVE_ARRAY, len(self._live), array, descriptor)
        self.fixed_an_array = True
        digest = hashlib.blake2b(now.tobytes(), digest_size=16).digest()
        return self.input(Kind.ARRAY, (digest, descriptor), now, descriptor)

    def settle_arrays(self) -> None:
        """An array that the function itself has since changed counts as it was when used."""
        for number, (array, then) in enumerate(self._live, 1):
            if not same_array(array, then):
                node = self._nodes[Kind.LIVE_ARRAY, number]
                self.sources[node] = self.sources[node]._replace(thing=then)

    def gradient(self, variable: Variable, real: Gradient) -> Gradient:
        if variable not in self.gradients:
            self._observer.variable(variable, "a variable")
            first = None
            if real.tensor is not None:
                first = self.tensor(
                    self.input(Kind.GRADIENT, id(real), real, real.tensor.descriptor)
                )
            for source in real.sources:
                self.stand_ins.setdefault(source, (Backward(source.applied), real))
            sources = tuple(self.stand_ins[source][0] for source in real.sources)
            self.gradients[variable] = real, first, Gradient(first, sources, real.has_trainer)
        return self.gradients[variable][2]
