"""Reductions, and broadcasting, which is the adjoint of a sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.base.descriptors import Shape, TensorDescriptor, strided
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.node import Batch, Cotangents, Node, Op, ValueType, node_operator
from cudnnwrap.graph.op_kinds import Index, View
from cudnnwrap.graph.ops.constants import constant
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.ir.expr.scalar import ZERO


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats the axes of one element. The input has as many axes as `shape`."""

    shape: Shape

    def infer(self, *inputs: Node) -> ValueType:
        return self.shape, inputs[0].dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        extents = enumerate(zip(node.inputs[0].shape, node.shape))
        return [reduce(g, "sum", tuple(axis for axis, (old, new) in extents if old != new))]

    def batch(self, node: Node, batch: Batch) -> Node:
        return Broadcast((batch.size, *self.shape))(*batch.inputs)

    def layout(self, node: Node) -> TensorDescriptor:
        source = node.inputs[0].descriptor
        strides = tuple(0 if n == 1 else stride for n, stride in zip(source.shape, source.strides))
        return strided(self.shape, node.dtype, strides, source.alignment)

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(ZERO if n == 1 else at for n, at in zip(node.inputs[0].shape, index))


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape | None:
    """The shape that all broadcast to, if any. NumPy's own function would pin symbolic sizes."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent != 1 and extent != result[axis]:
                return None
    return tuple(result)


def broadcast_to(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    if len(padded) > len(shape) or any(old not in (1, new) for old, new in zip(padded, shape)):
        raise ShapeError(f"shape {x.shape} does not broadcast to {shape}")
    x = reshape(x, padded)
    return x if padded == shape else Broadcast(shape)(x)


def zeros(shape: Shape, dtype: DataType) -> Node:
    return broadcast_to(constant(0, dtype), shape)


def broadcast_vector(x: Node, axis: int) -> Node | None:
    """The node that x repeats, if that has just one value for each position along `axis`."""
    source = x.inputs[0] if isinstance(x.op, Broadcast) else x
    return source if source.size == source.shape[axis] == x.shape[axis] else None


@dataclass(frozen=True)
class Reduce(Op):
    """The "sum", "max", "min" or "m2" over `axes`, which keep one element each.

    "m2" is the sum of the squared distances from the mean. A pass also makes "exp_rest" (see
    `ir/expr/exp_rest.py`). Fusion puts a reduction in one kernel with the ops around it.
    """

    kind: str
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.kind

    def infer(self, *inputs: Node) -> ValueType:
        (x,) = inputs
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)), x.dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        (x,) = node.inputs
        if self.kind == "sum":
            return [broadcast_to(g, x.shape)]
        if self.kind == "m2":
            return [(x - reduce(x, "sum", self.axes) / (x.size // max(node.size, 1))) * (g + g)]
        # All elements that equal the extreme, or are NaN, share the cotangent.
        ties = apply("equal", x, node) | apply("not_equal", x, x)
        return [where(ties, g / reduce(ties.astype(g.dtype), "sum", self.axes), 0)]

    def batch(self, node: Node, batch: Batch) -> Node:
        return Reduce(self.kind, tuple(axis + 1 for axis in self.axes))(*batch.inputs)


@node_operator
def reduce(x: Node, kind: str, axes: tuple[int, ...]) -> Node:
    """Half types are reduced in float32, and rounded once."""
    axes = tuple(axis for axis in axes if x.shape[axis] != 1)
    if not axes:
        return x - x if kind == "m2" else x
    op = Reduce(kind, axes)
    if math.prod(x.shape[axis] for axis in axes):
        return op(widened(x)).astype(x.dtype)
    if kind in ("max", "min"):
        raise ShapeError(f"{kind} over the empty axes {axes} of shape {x.shape} has no value")
    return zeros(*op.infer(x))


def drop_axes(x: Node, axes: tuple[int, ...]) -> Node:
    """Removes `axes`, which have one element each."""
    return reshape(x, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


def counting_type(count: int) -> DataType:
    """The narrowest type that holds 0 to `count`."""
    if count < 256:
        return DataType.UINT8
    return DataType.INT32 if count < 1 << 31 else DataType.INT64
