"""Running sums, whose adjoint runs the other way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph.node import Batch, Cotangents, Node
from cudnnwrap.graph.op_kinds import LibraryCall
from cudnnwrap.graph.ops.gather import on_real_and_imaginary
from cudnnwrap.graph.ops.layout import batch_into_first_axis, packed, reshape
from cudnnwrap.graph.ops.reduction import zeros
from cudnnwrap.graph.ops.slicing import concatenate, slice_axis
from cudnnwrap.handler import Handler
from cudnnwrap.library.operation import Operation

_BLOCK_LENGTH = 1024
"""One thread adds up this many values. Longer sums go in blocks, which also rounds less."""
_BACKWARDS = slice(None, None, -1)


@dataclass(frozen=True)
class Cumsum(LibraryCall):
    """Along the middle one of three axes."""

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [slice_axis(self(slice_axis(g, 1, _BACKWARDS)), 1, _BACKWARDS)]

    def batch(self, node: Node, batch: Batch) -> Node:
        return batch_into_first_axis(node, batch)

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        return [packed(inputs[0])]

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        return handler.kernels.cumsum(layouts[-1])


def in_blocks(x: Node) -> Node:
    """`Cumsum` within each block, plus the total of all blocks before it."""
    outer, length, inner = x.shape
    if length <= _BLOCK_LENGTH:
        return Cumsum()(x)
    blocks = -(-length // _BLOCK_LENGTH)
    padded = concatenate(x, zeros((outer, -length % _BLOCK_LENGTH, inner), x.dtype), axis=1)
    within = in_blocks(reshape(padded, (-1, _BLOCK_LENGTH, inner)))
    within = reshape(within, (outer, blocks, _BLOCK_LENGTH, inner))
    totals = reshape(
        slice_axis(slice_axis(within, 2, slice(-1, None)), 1, slice(-1)), (outer, -1, inner)
    )
    before = concatenate(zeros((outer, 1, inner), x.dtype), in_blocks(totals), axis=1)
    sums = within + reshape(before, (outer, blocks, 1, inner))
    return slice_axis(reshape(sums, padded.shape), 1, slice(length))


def cumsum(x: Node, axis: int) -> Node:
    if not x.size:
        return x
    lines = reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1))
    return reshape(on_real_and_imaginary(Cumsum(), lines), x.shape)
