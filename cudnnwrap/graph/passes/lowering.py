"""Translates nodes that share one loop into the expressions and stores of a kernel."""

from collections.abc import Callable, Iterable, Sequence

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.graph.node import Assignment, Node
from cudnnwrap.graph.op_kinds import FusibleOp, Index, View
from cudnnwrap.graph.ops.bounds_check import CheckIndices
from cudnnwrap.graph.ops.reduction import Reduce
from cudnnwrap.graph.step import KernelStep, MemoryRef
from cudnnwrap.ir.expr import scalar
from cudnnwrap.ir.expr.scalar import ZERO, Expr, axis_mask
from cudnnwrap.ir.kernel import Kernel, LoopNest, Store


class CannotFuse(Exception):
    """A node needs a value of its own kernel from another iteration of the loop."""


class Lowering:
    """Builds the expressions of one kernel.

    Args:
        nest: the kernel's loop.
        materialized: the nodes that are loaded, unless they are `members` of this kernel.
        flag: the node of the fault flag.
        slot: gives the position of an operand among those of the kernel.
        in_place: whether the kernel writes to variables that it may also read.
    """

    def __init__(
        self,
        nest: LoopNest,
        materialized: set[Node],
        flag: Node,
        slot: Callable[[MemoryRef], int],
        in_place: bool = False,
    ) -> None:
        self.members: dict[Node, tuple[Index, Expr]] = {}
        """The materialized nodes that this kernel computes, with the index and value of each."""
        self._nest, self._materialized, self._flag, self._slot = nest, materialized, flag, slot
        self._in_place = in_place
        self._elements: dict[tuple[Node, Index], Expr] = {}

    def clear_cache(self) -> None:
        self._elements.clear()

    def computed(self) -> list[Node]:
        """The nodes that do work in this kernel. Layers share their constants and views."""
        inlined = [x for x, _ in self._elements if x not in self._materialized]
        if {x.scope.forward is not None for x in self.members if x.scope} == {True}:
            # Forward work that a gradient repeats is a part of that gradient's cost.
            inlined = [x for x in inlined if not x.scope or x.scope.forward]
        return [*self.members, *(x for x in inlined if x.inputs and not x.op.is_view)]

    def compute(self, node: Node, index: Index) -> tuple[Index, Expr]:
        """A materialized node's index and value. For a reduction, `index` runs over its input."""
        op = node.op
        if isinstance(op, Reduce):
            value = self.read(node.inputs[0], index)
            own_index = tuple(ZERO if axis in op.axes else at for axis, at in enumerate(index))
            return own_index, value.reduce(op.kind, tuple(index[axis].detail for axis in op.axes))
        if isinstance(op, CheckIndices):
            detail = self._slot(MemoryRef.of(self._flag)), op.limit, op.code
            value = op.normalized(self.read(node.inputs[0], index))
            return index, scalar.make("checked", node.dtype, (value,), detail)
        return index, self._element(node, index)

    def read(self, node: Node, index: Index) -> Expr:
        """The element of any node: loaded, taken from a member, or inlined."""
        if (node, index) not in self._elements:
            self._elements[node, index] = self._read(node, index)
        return self._elements[node, index]

    def _read(self, node: Node, index: Index) -> Expr:
        if node.base in self._materialized and node.base not in self.members:
            return self._load(node, index)
        if isinstance(node.op, View):
            source_index = node.op.source_index(node, index)
            if source_index is None:
                raise CannotFuse
            return self._read(node.inputs[0], source_index)
        if node in self.members:
            own_index, value = self.members[node]
            if not _differ(own_index, index, node.shape):
                return value
            # A row's first element, from which moments are measured, is cheap to compute again.
            is_first = all(at is own or at is ZERO for at, own in zip(index, own_index))
            if not (is_first and isinstance(node.op, FusibleOp)):
                raise CannotFuse
        return self._element(node, index)

    def _element(self, node: Node, index: Index) -> Expr:
        assert isinstance(node.op, FusibleOp), f"{node.op.name} is of no kind that can run"
        value = node.op.element(node, index, self.read)
        assert value.dtype is node.dtype, f"the element of {node} is {value.dtype}"
        return value

    def _load(self, node: Node, index: Index) -> Expr:
        written_index = self._nest.index(node.shape) if self._in_place else None
        elsewhere = written_index is not None and _differ(written_index, index, node.shape)
        slot = self._slot(MemoryRef(node.base, node.offset, node.descriptor, elsewhere))
        return scalar.load(slot, node.descriptor, index, len(self._nest.shape))


def _differ(one: Index, other: Index, shape: Shape) -> bool:
    return any(a is not b and extent != 1 for a, b, extent in zip(one, other, shape))


def loads(
    nest: LoopNest, value: Node, materialized: set[Node], flag: Node, in_place: bool = False
) -> list[MemoryRef]:
    """What a kernel must load to compute `value`."""
    loaded: dict[MemoryRef, int] = {}
    index = nest.index(value.shape)
    assert index is not None
    lowering = Lowering(
        nest, materialized, flag, lambda ref: loaded.setdefault(ref, len(loaded)), in_place
    )
    lowering.read(value, index)
    return list(loaded)


def kernel_step(
    nest: LoopNest,
    materialized: set[Node],
    flag: Node,
    members: Sequence[tuple[Node, Index]],
    outputs: Sequence[Assignment],
    loaded: Iterable[MemoryRef],
    in_place: bool = False,
) -> KernelStep:
    """The kernel that computes `members` from `loaded`, and stores each (target, value) output.

    One that writes to variables `in_place` does nothing while the fault flag is set.
    """
    writes = [MemoryRef.of(target) for target, _ in outputs]
    if any(isinstance(node.op, CheckIndices) for node, _ in members):
        writes.append(MemoryRef.of(flag))
    reads = [ref for ref in loaded if ref not in writes]
    if in_place:
        reads.append(MemoryRef.of(flag))
    operands = reads + writes

    lowering = Lowering(nest, materialized, flag, operands.index, in_place)
    for node, index in members:
        lowering.members[node] = lowering.compute(node, index)
    stores, all_axes = [], axis_mask(range(len(nest.shape)))
    for target, node in outputs:
        own_index = (
            lowering.members[node][0] if node in lowering.members else nest.index(node.shape)
        )
        assert own_index is not None
        slot = operands.index(MemoryRef.of(target))
        access, _ = scalar.locate(slot, target.descriptor, own_index, len(nest.shape))
        stores.append(Store(access, lowering.read(node, own_index), access.axes != all_axes))

    flag_slot = operands.index(MemoryRef.of(flag)) if in_place else None
    layouts = tuple(ref.descriptor for ref in operands)
    kernel = Kernel(nest.shape, layouts, len(writes), tuple(stores), flag_slot)
    return KernelStep.of(kernel, operands, lowering.computed())
