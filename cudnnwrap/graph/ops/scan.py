"""Running sums, whose adjoint runs the other way."""

import math
from dataclasses import dataclass

from cudnnwrap.base.descriptors import dense
from cudnnwrap.graph.node import Cotangents, LibraryCall, Node
from cudnnwrap.graph.ops.gather import by_parts
from cudnnwrap.graph.ops.layout import packed, reshape
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.graph.ops.slicing import along, concatenate
from cudnnwrap.handler import Handler
from cudnnwrap.library.operation import Operation

_LONGEST_LINE = 1024
"""One thread adds up a line. Longer ones go in two levels, which also keeps the rounding small."""
_BACKWARDS = slice(None, None, -1)


@dataclass(frozen=True)
class Cumsum(LibraryCall):
    def prepare(self, node: Node, handler: Handler) -> Operation:
        return handler.kernels.cumsum(node.descriptor)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [along(_running(along(g, 1, _BACKWARDS)), 1, _BACKWARDS)]


def _running(x: Node) -> Node:
    """Along the middle one of three axes."""
    outer, length, inner = x.shape
    if length <= _LONGEST_LINE:
        return Node(Cumsum(), (packed(x),), dense(x.shape, x.dtype))

    def zeros(count: int) -> Node:
        return broadcast_to(x.constant(0, x.dtype), (outer, count, inner))

    lines = -(-length // _LONGEST_LINE)
    whole = concatenate(x, zeros(-length % _LONGEST_LINE), axis=1)
    within = reshape(
        _running(reshape(whole, (-1, _LONGEST_LINE, inner))), (outer, lines, -1, inner)
    )
    totals = reshape(along(along(within, 2, slice(-1, None)), 1, slice(-1)), (outer, -1, inner))
    before = reshape(concatenate(zeros(1), _running(totals), axis=1), (outer, lines, 1, inner))
    return along(reshape(within + before, whole.shape), 1, slice(length))


def cumsum(x: Node, axis: int) -> Node:
    if not x.size:
        return x
    lines = reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1))
    return reshape(by_parts(_running, lines), x.shape)
