"""Slices, and their adjoints: writing into a slice, and joining tensors."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor, dense, preferred_order, strided
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.node import Cotangents, FusibleOp, Index, LibraryCall, Node, Read, View
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.promotion import promote
from cudnnwrap.ir.expr.scalar import ZERO, Expr
from cudnnwrap.library.operation import Operation

Ranges = tuple[range, ...]
"""The positions taken along each axis."""


def _shift(whole: TensorDescriptor, ranges: Ranges) -> int:
    if not all(ranges):
        return 0
    lowest = sum(min(r[0] * step, r[-1] * step) for r, step in zip(ranges, whole.strides))
    return (whole.origin + lowest) * whole.dtype.itemsize


@dataclass(frozen=True)
class Slice(View):
    ranges: Ranges

    def shift(self, node: Node) -> int:
        return _shift(node.inputs[0].descriptor, self.ranges)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        zeros = broadcast_to(g.constant(0, g.dtype), node.inputs[0].shape)
        return [replace_slice(zeros, g, self.ranges)]


def take_slice(x: Node, ranges: Ranges) -> Node:
    whole = x.descriptor
    if ranges == tuple(map(range, x.shape)):
        return x
    strides = tuple(r.step * step for r, step in zip(ranges, whole.strides))
    alignment = math.gcd(whole.alignment, _shift(whole, ranges))
    return Node(Slice(ranges), (x,), strided(tuple(map(len, ranges)), x.dtype, strides, alignment))


@dataclass(frozen=True)
class First(Slice):
    """A slice that kernels can compute in passing, so that its source need not be in memory."""

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(ZERO if extent == 1 else at for extent, at in zip(node.shape, index))


def first_along(x: Node, axes: tuple[int, ...]) -> Node:
    """The first element along each of `axes`, which stay with that one element."""
    ranges = tuple(range(1 if axis in axes else extent) for axis, extent in enumerate(x.shape))
    return Node(First(ranges), (x,), take_slice(x, ranges).descriptor)


@dataclass(frozen=True)
class ReplaceSlice(FusibleOp):
    ranges: Ranges
    pointwise = False

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        conditions, inner = [], []
        for at, taken, extent in zip(index, self.ranges, node.shape):
            if taken == range(extent):
                inner.append(at)
                continue
            distance = at - taken.start if taken.step > 0 else taken.start - at
            position = apply("_quotient", abs(distance), abs(taken.step))
            hit = apply("equal", position * abs(taken.step), distance) & (position < len(taken))
            conditions.append(hit)
            inner.append(where(hit, position, 0))
        whole, part = node.inputs
        inside = functools.reduce(operator.and_, conditions)
        result: Expr = where(inside, read(part, tuple(inner)), read(whole, index))
        return result

    def vjp(self, node: Node, g: Node) -> Cotangents:
        part = take_slice(g, self.ranges)
        return [replace_slice(g, g.constant(0, g.dtype), self.ranges), part]


def replace_slice(whole: Node, part: Node, ranges: Ranges) -> Node:
    part = broadcast_to(part.astype(whole.dtype), tuple(map(len, ranges)))
    if ranges == tuple(map(range, whole.shape)):
        return part
    if not part.size:
        return whole
    order = preferred_order([whole.descriptor, part.descriptor])
    return Node(ReplaceSlice(ranges), (whole, part), dense(whole.shape, whole.dtype, order))


def along(x: Node, axis: int, taken: slice) -> Node:
    ranges = [range(extent) for extent in x.shape]
    ranges[axis] = ranges[axis][taken]
    return take_slice(x, tuple(ranges))


@dataclass(frozen=True)
class Concatenate(LibraryCall):
    axis: int

    def prepare(self, node: Node, handler: Handler) -> Operation:
        parts = [x.descriptor for x in node.inputs]
        return handler.kernels.concatenate(parts, node.descriptor, self.axis)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        ends = itertools.accumulate((x.shape[self.axis] for x in node.inputs), initial=0)
        return [along(g, self.axis, slice(*pair)) for pair in itertools.pairwise(ends)]


def concatenate(*parts: Node, axis: int) -> Node:
    first, dtype = parts[0].shape, promote(x.dtype for x in parts)
    for x in parts:
        if x.ndim != len(first) or any(
            m != n for at, (m, n) in enumerate(zip(x.shape, first)) if at != axis
        ):
            raise ShapeError(f"concatenate: shapes {first} and {x.shape} differ off axis {axis}")
    shape = (*first[:axis], sum(x.shape[axis] for x in parts), *first[axis + 1 :])
    filled = [x.astype(dtype) for x in parts if x.size]
    if len(filled) < 2:
        return filled[0] if filled else broadcast_to(parts[0].constant(0, dtype), shape)
    return Node(
        Concatenate(axis),
        filled,
        dense(shape, dtype, preferred_order(x.descriptor for x in filled)),
    )
