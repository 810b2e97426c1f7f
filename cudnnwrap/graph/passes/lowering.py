"""A group of anchors that share one loop, and its translation to a kernel."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cudnnwrap.base.descriptors import Shape, TensorDescriptor
from cudnnwrap.graph.node import FusibleOp, Index, Node, View
from cudnnwrap.graph.ops.elementwise import CheckIndices
from cudnnwrap.graph.ops.reduction import Reduce
from cudnnwrap.ir.expr import scalar
from cudnnwrap.ir.expr.scalar import ZERO, Expr, bits
from cudnnwrap.ir.kernel import Kernel, Nest, Store


class Place(NamedTuple):
    """Where an operand is: in the memory of the node `base`."""

    base: Node
    offset: int
    descriptor: TensorDescriptor
    moved: bool = False
    """A variable that is being assigned is read at other points than it is written."""

    @classmethod
    def of(cls, node: Node) -> "Place":
        return cls(node.base, node.offset, node.descriptor)


class Misaligned(Exception):
    """A node needs a member of its group at another point of the loop than its own."""


class Lowering:
    """Builds the expressions of one kernel."""

    def __init__(
        self,
        nest: Nest,
        anchors: set[Node],
        flag: Node,
        slot: Callable[[Place], int],
        assigning: bool = False,
    ) -> None:
        self.members: dict[Node, tuple[Index, Expr]] = {}
        self._nest, self._anchors, self._flag, self._slot = nest, anchors, flag, slot
        self._assigning = assigning
        self._done: dict[tuple[Node, Index], Expr] = {}

    def forget(self) -> None:
        self._done.clear()

    def member(self, node: Node, index: Index) -> tuple[Index, Expr]:
        """An anchor's own index and value. For a reduction, `index` runs over its input."""
        op = node.op
        if isinstance(op, Reduce):
            value = self.read(node.inputs[0], index)
            kept = tuple(ZERO if axis in op.axes else at for axis, at in enumerate(index))
            return kept, value.reduce(op.kind, tuple(index[axis].detail for axis in op.axes))
        if isinstance(op, CheckIndices):
            detail = self._slot(Place.of(self._flag)), op.limit, op.code
            return index, scalar.make(
                "checked", node.dtype, (op.lenient(self.read(node.inputs[0], index)),), detail
            )
        assert isinstance(op, FusibleOp)
        return index, op.element(node, index, self.read)

    def read(self, node: Node, index: Index) -> Expr:
        if (node, index) not in self._done:
            self._done[node, index] = self._read(node, index)
        return self._done[node, index]

    def _read(self, node: Node, index: Index) -> Expr:
        while node.base not in self._anchors or node.base in self.members:
            if isinstance(node.op, View):
                source = node.op.source_index(node, index)
                if source is None:
                    raise Misaligned
                node, index = node.inputs[0], source
            elif node in self.members:
                own, value = self.members[node]
                if _differ(own, index, node.shape):
                    raise Misaligned
                return value
            else:
                assert isinstance(node.op, FusibleOp)
                return node.op.element(node, index, self.read)
        here = self._nest.index(node.shape) if self._assigning else None
        moved = here is not None and _differ(here, index, node.shape)
        slot = self._slot(Place.of(node)._replace(moved=moved))
        return scalar.load(slot, node.descriptor, index, len(self._nest.shape))


def _differ(one: Index, other: Index, shape: Shape) -> bool:
    return any(a is not b and extent != 1 for a, b, extent in zip(one, other, shape))


def build_kernel(
    nest: Nest,
    anchors: set[Node],
    flag: Node,
    members: Sequence[tuple[Node, Index]],
    outputs: Sequence[tuple[Node, Node]],
    loaded: Iterable[Place],
    guarded: bool = False,
) -> tuple[Kernel, list[Place]]:
    """The kernel that stores each (target, value) of `outputs`, and its operands' places."""
    written = [Place.of(target) for target, _ in outputs]
    written += [Place.of(flag)] * any(isinstance(node.op, CheckIndices) for node, _ in members)
    places = [place for place in loaded if place not in written]
    places += [Place.of(flag)] * guarded + written
    lowering = Lowering(nest, anchors, flag, places.index, assigning=guarded)
    for node, index in members:
        lowering.members[node] = lowering.member(node, index)

    stores, everything = [], bits(range(len(nest.shape)))
    for target, node in outputs:
        own = lowering.members[node][0] if node in lowering.members else nest.index(node.shape)
        assert own is not None
        slot = places.index(Place.of(target))
        access, _ = scalar.locate(slot, target.descriptor, own, len(nest.shape))
        stores.append(Store(access, lowering.read(node, own), reduced=access.axes != everything))
    unless = places.index(Place.of(flag)) if guarded else None
    operands = tuple(place.descriptor for place in places)
    return Kernel(nest.shape, operands, len(written), tuple(stores), unless), places
