"""Reductions, and broadcasting, which is the adjoint of a sum."""

import math
from dataclasses import dataclass

from cudnnwrap.base.descriptors import Shape, dense, preferred_order, strided
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.node import Cotangents, Index, Node, Op, View, primitive
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.ir.expr.scalar import ZERO


@dataclass(frozen=True)
class Broadcast(View):
    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(ZERO if n == 1 else at for n, at in zip(node.inputs[0].shape, index))

    def vjp(self, node: Node, g: Node) -> Cotangents:
        sizes = enumerate(zip(node.inputs[0].shape, node.shape))
        return [reduce(g, "sum", tuple(axis for axis, (a, b) in sizes if a != b))]


def broadcast_to(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    if len(padded) > len(shape) or any(a not in (1, b) for a, b in zip(padded, shape)):
        raise ShapeError(f"shape {x.shape} does not broadcast to {shape}")
    x = reshape(x, padded)
    if padded == shape:
        return x
    strides = tuple(0 if n == 1 else step for n, step in zip(padded, x.descriptor.strides))
    return Node(Broadcast(), (x,), strided(shape, x.dtype, strides, x.descriptor.alignment))


def along_axis(x: Node, axis: int) -> Node | None:
    """The node that x repeats, if that has one value for each position along `axis`."""
    source = x.inputs[0] if isinstance(x.op, Broadcast) else x
    return source if source.size == source.shape[axis] == x.shape[axis] else None


@dataclass(frozen=True)
class Reduce(Op):
    kind: str
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.kind

    def vjp(self, node: Node, g: Node) -> Cotangents:
        (x,) = node.inputs
        if self.kind == "sum":
            return [broadcast_to(g, x.shape)]
        if self.kind == "m2":
            return [(x - reduce(x, "sum", self.axes) / (x.size // max(node.size, 1))) * (g + g)]
        ties = apply("equal", x, node) | apply("not_equal", x, x)  # they share the cotangent
        return [where(ties, g / reduce(ties.astype(g.dtype), "sum", self.axes), 0)]


@primitive
def reduce(x: Node, kind: str, axes: tuple[int, ...]) -> Node:
    axes = tuple(axis for axis in axes if x.shape[axis] != 1)
    if not axes:
        return x - x if kind == "m2" else x
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    if not math.prod(x.shape[axis] for axis in axes):
        if kind in ("max", "min"):
            raise ShapeError(f"{kind} over the empty axes {axes} of shape {x.shape} has no value")
        return broadcast_to(x.constant(0, x.dtype), shape)
    wide = widened(x)
    order = preferred_order([x.descriptor])
    return Node(Reduce(kind, axes), (wide,), dense(shape, wide.dtype, order)).astype(x.dtype)


def drop_axes(x: Node, axes: tuple[int, ...]) -> Node:
    return reshape(x, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


def counting_type(count: int) -> DataType:
    """The narrowest type that holds 0 to `count`."""
    return DataType.UINT8 if count < 256 else DataType.INT32 if count < 1 << 31 else DataType.INT64
