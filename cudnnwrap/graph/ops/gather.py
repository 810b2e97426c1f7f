"""Indexing by integer tensors, and its adjoint, which adds values up where they came from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cudnnwrap.base.descriptors import Shape, dense, preferred_order
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Cotangents, FusibleOp, Index, LibraryCall, Node, Read
from cudnnwrap.graph.ops.layout import move_axes, packed, part, reshape
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.operand import widened
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class Gather(FusibleOp):
    axis: int
    pointwise = False

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        x, *indices = node.inputs
        end = self.axis + indices[0].ndim
        found = [read(each, index[self.axis : end]) for each in indices]
        return read(x, (*index[: self.axis], *found, *index[end:]))

    def vjp(self, node: Node, g: Node) -> Cotangents:
        x, *indices = node.inputs
        indexed = x.shape[self.axis : self.axis + len(indices)]
        others = x.shape[: self.axis] + x.shape[self.axis + len(indices) :]
        values = reshape(
            move_axes(g, self.axis, indices[0].ndim, 0), (indices[0].size, math.prod(others))
        )
        total = by_parts(
            lambda v: scatter("sum", flat(indices, indexed), v, math.prod(indexed)), values
        )
        back = move_axes(reshape(total, indexed + others), 0, len(indices), self.axis)
        return [back, *[None] * len(indices)]


def gather(x: Node, axis: int, indices: Sequence[Node]) -> Node:
    """Indices of one shape, which are in range, take the place of as many axes from `axis` on."""
    shape = x.shape[:axis] + indices[0].shape + x.shape[axis + len(indices) :]
    order = preferred_order([x.descriptor]) if len(indices) == indices[0].ndim else None
    return Node(Gather(axis), (x, *indices), dense(shape, x.dtype, order))


def flat(indices: Sequence[Node], extents: Shape) -> Node:
    """The row-major position of each tuple of indices, as a vector."""
    position = indices[0].astype(DataType.INT64)
    for index, extent in zip(indices[1:], extents[1:]):
        position = position * extent + index
    return reshape(position, (position.size,))


def by_parts(linear: Callable[[Node], Node], x: Node) -> Node:
    """A linear function that knows only float32 and wider real types, on any type."""
    if not x.dtype.is_complex:
        return linear(widened(x)).astype(x.dtype)
    result: Node = linear(part(x, False)) + linear(part(x, True)) * 1j
    return result


@dataclass(frozen=True)
class Scatter(LibraryCall):
    kind: str

    def prepare(self, node: Node, handler: Handler) -> Operation:
        values = dense(node.inputs[1].shape, node.dtype)
        return handler.kernels.scatter(self.kind, values, node.shape[0])

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [None, gather(g, 0, node.inputs[:1])]


def scatter(kind: str, indices: Node, values: Node, rows: int) -> Node:
    """Each row is the "sum" or "max" of zero and the rows of `values` whose index names it."""
    shape = rows, values.shape[1]
    if not values.size:
        return broadcast_to(values.constant(0, values.dtype), shape)
    return Node(Scatter(kind), (packed(indices), packed(values)), dense(shape, values.dtype))
