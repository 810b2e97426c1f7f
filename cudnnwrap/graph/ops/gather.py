"""Indexing by integer tensors, and its adjoint, which adds values up where they came from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cudnnwrap.base.descriptors import Shape, TensorDescriptor, dense, preferred_order
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Batch, Cotangents, Node, ValueType
from cudnnwrap.graph.op_kinds import FusibleOp, Index, LibraryCall, Read
from cudnnwrap.graph.ops.constants import positions
from cudnnwrap.graph.ops.layout import move_axes, packed, part, reshape
from cudnnwrap.graph.ops.reduction import broadcast_to, zeros
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.operand import widened
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class Gather(FusibleOp):
    """x, indexed from `axis` on by the other inputs, which have one shape and are in range."""

    axis: int
    pointwise = False

    def infer(self, *inputs: Node) -> ValueType:
        x, *indices = inputs
        before, after = x.shape[: self.axis], x.shape[self.axis + len(indices) :]
        return before + indices[0].shape + after, x.dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        x, *indices = node.inputs
        indexed = x.shape[self.axis : self.axis + len(indices)]
        others = x.shape[: self.axis] + x.shape[self.axis + len(indices) :]
        rows = move_axes(g, self.axis, indices[0].ndim, 0)
        rows = reshape(rows, (indices[0].size, math.prod(others)))
        totals = on_real_and_imaginary(
            lambda values: scatter(
                "sum", ravel_index(indices, indexed), values, math.prod(indexed)
            ),
            rows,
        )
        of_x = move_axes(reshape(totals, indexed + others), 0, len(indices), self.axis)
        return [of_x, *[None] * len(indices)]

    def batch(self, node: Node, batch: Batch) -> Node:
        x, *indices = batch.inputs
        if not any(batch.has_axis[1:]):
            return gather(x, self.axis + 1, batch.given[1:])
        if batch.has_axis[0]:  # each sample's indices go to its own x
            shape = indices[0].shape
            samples = broadcast_to(positions(shape, [0], DataType.INT64), shape)
            found = gather(move_axes(x, 0, 1, self.axis), self.axis, [samples, *indices])
        else:
            found = gather(batch.given[0], self.axis, indices)
        return move_axes(found, self.axis, 1, 0)

    def layout(self, node: Node) -> TensorDescriptor:
        """That of x, with the indices' axes in the place of the first that they index."""
        x, *indices = node.inputs
        order = preferred_order([x.descriptor])
        if order and x.ndim != node.ndim:
            made = [[axis] for axis in range(self.axis)]
            made += [list(range(self.axis, self.axis + indices[0].ndim))] + [[]] * len(indices[1:])
            made += [[axis + node.ndim - x.ndim] for axis in range(len(made), x.ndim)]
            order = tuple(new for axis in order for new in made[axis])
        return dense(node.shape, node.dtype, order)

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        x, *indices = node.inputs
        end = self.axis + indices[0].ndim
        found = [read(each, index[self.axis : end]) for each in indices]
        return read(x, (*index[: self.axis], *found, *index[end:]))


def gather(x: Node, axis: int, indices: Sequence[Node]) -> Node:
    """Indices of one shape, which are in range, take the place of as many axes from `axis` on."""
    return Gather(axis)(x, *indices)


def ravel_index(indices: Sequence[Node], extents: Shape) -> Node:
    """The row-major position of each tuple of indices, as a vector."""
    position = indices[0].astype(DataType.INT64)
    for index, extent in zip(indices[1:], extents[1:]):
        position = position * extent + index
    return reshape(position, (position.size,))


def on_real_and_imaginary(linear: Callable[[Node], Node], x: Node) -> Node:
    """Extends a linear function that takes no half or complex type to all types."""
    if not x.dtype.is_complex:
        return linear(widened(x)).astype(x.dtype)
    result: Node = linear(part(x, False)) + linear(part(x, True)) * 1j
    return result


@dataclass(frozen=True)
class Scatter(LibraryCall):
    """From (indices, values) to a matrix of `rows` rows. Only the "sum" has a derivative."""

    kind: str
    rows: int

    @property
    def name(self) -> str:
        return "scatter" if self.kind == "sum" else f"scatter {self.kind}"

    def infer(self, *inputs: Node) -> ValueType:
        _, values = inputs
        return (self.rows, values.shape[1]), values.dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        if self.kind != "sum":
            return super().vjp(node, g)
        return [None, gather(g, 0, node.inputs[:1])]

    def batch(self, node: Node, batch: Batch) -> Node:
        indices, values = batch.inputs
        starts = positions(indices.shape, [0], DataType.INT64) * self.rows
        rows = reshape(starts + indices, (indices.size,))
        values = reshape(values, (indices.size, node.shape[1]))
        totals = scatter(self.kind, rows, values, batch.size * self.rows)
        return reshape(totals, (batch.size, *node.shape))

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        return [packed(x) for x in inputs]

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        values = dense(layouts[1].shape, layouts[-1].dtype)
        return handler.kernels.scatter(self.kind, values, self.rows)


def scatter(kind: str, indices: Node, values: Node, rows: int) -> Node:
    """Each row is the "sum" or "max" of zero and the rows of `values` whose index names it."""
    op = Scatter(kind, rows)
    return op(indices, values) if values.size else zeros(*op.infer(indices, values))
