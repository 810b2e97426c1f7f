"""Slices, and their adjoints: writing into a slice, and joining tensors."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor, dense, preferred_order, strided
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.node import Cotangents, Node, ValueType
from cudnnwrap.graph.op_kinds import FusibleOp, Index, LibraryCall, Read, View
from cudnnwrap.graph.ops.reduction import broadcast_to, zeros
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.promotion import promote
from cudnnwrap.ir.expr.scalar import ZERO, Expr
from cudnnwrap.library.operation import Operation

Ranges = tuple[range, ...]
"""The positions taken along each axis."""


@dataclass(frozen=True)
class Slice(View):
    ranges: Ranges

    def infer(self, *inputs: Node) -> ValueType:
        return tuple(map(len, self.ranges)), inputs[0].dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [replace_slice(zeros(node.inputs[0].shape, g.dtype), g, self.ranges)]

    def layout(self, node: Node) -> TensorDescriptor:
        whole = node.inputs[0].descriptor
        strides = tuple(taken.step * stride for taken, stride in zip(self.ranges, whole.strides))
        alignment = math.gcd(whole.alignment, self.byte_offset(node))
        return strided(node.shape, node.dtype, strides, alignment)

    def byte_offset(self, node: Node) -> int:
        if not node.size:
            return 0
        whole = node.inputs[0].descriptor
        ends = [(r[0] * stride, r[-1] * stride) for r, stride in zip(self.ranges, whole.strides)]
        return (whole.origin + sum(map(min, ends))) * node.dtype.itemsize


def take_slice(x: Node, ranges: Ranges) -> Node:
    return x if ranges == tuple(map(range, x.shape)) else Slice(ranges)(x)


def along(x: Node, axis: int, taken: slice) -> Node:
    """A slice along one axis."""
    ranges = [range(extent) for extent in x.shape]
    ranges[axis] = ranges[axis][taken]
    return take_slice(x, tuple(ranges))


@dataclass(frozen=True)
class FirstElement(Slice):
    """A slice that a kernel can compute where it is used, so that its input need not be stored."""

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(ZERO if extent == 1 else at for extent, at in zip(node.shape, index))


def first_along(x: Node, axes: tuple[int, ...]) -> Node:
    """The first element along each of `axes`, which keep that one element."""
    ranges = tuple(range(1 if axis in axes else extent) for axis, extent in enumerate(x.shape))
    return FirstElement(ranges)(x)


@dataclass(frozen=True)
class ReplaceSlice(FusibleOp):
    """The first input, with the second in place of its slice `ranges`."""

    ranges: Ranges
    pointwise = False

    def vjp(self, node: Node, g: Node) -> Cotangents:
        of_part = take_slice(g, self.ranges)
        return [replace_slice(g, g.constant(0, g.dtype), self.ranges), of_part]

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        conditions, index_in_part = [], []
        for at, taken, extent in zip(index, self.ranges, node.shape):
            if taken == range(extent):
                index_in_part.append(at)
                continue
            distance = at - taken.start if taken.step > 0 else taken.start - at
            position = apply("_quotient", abs(distance), abs(taken.step))
            hit = apply("equal", position * abs(taken.step), distance) & (position < len(taken))
            conditions.append(hit)
            index_in_part.append(where(hit, position, 0))
        whole, part = node.inputs
        inside = functools.reduce(operator.and_, conditions)
        result: Expr = where(inside, read(part, tuple(index_in_part)), read(whole, index))
        return result


def replace_slice(whole: Node, part: Node, ranges: Ranges) -> Node:
    """`whole` with `part`, which broadcasts, in place of a slice."""
    part = broadcast_to(part.astype(whole.dtype), tuple(map(len, ranges)))
    if ranges == tuple(map(range, whole.shape)):
        return part
    return ReplaceSlice(ranges)(whole, part) if part.size else whole


@dataclass(frozen=True)
class Concatenate(LibraryCall):
    axis: int

    def infer(self, *inputs: Node) -> ValueType:
        first = inputs[0].shape
        before, after = first[: self.axis], first[self.axis + 1 :]
        for x in inputs:
            others = x.shape[: self.axis], x.shape[self.axis + 1 :]
            if x.ndim != len(first) or others != (before, after):
                raise ShapeError(
                    f"concatenate: shapes {first} and {x.shape} differ off axis {self.axis}"
                )
        extent = sum(x.shape[self.axis] for x in inputs)
        return (*before, extent, *after), promote(x.dtype for x in inputs)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        ends = itertools.accumulate((x.shape[self.axis] for x in node.inputs), initial=0)
        return [along(g, self.axis, slice(*pair)) for pair in itertools.pairwise(ends)]

    def layout(self, node: Node) -> TensorDescriptor:
        return dense(node.shape, node.dtype, preferred_order(x.descriptor for x in node.inputs))

    def prepare(self, node: Node, handler: Handler) -> Operation:
        parts = [x.descriptor for x in node.inputs]
        return handler.kernels.concatenate(parts, node.descriptor, self.axis)


def concatenate(*parts: Node, axis: int) -> Node:
    op = Concatenate(axis)
    shape, dtype = op.infer(*parts)
    nonempty = [x.astype(dtype) for x in parts if x.size]
    if not nonempty:
        return zeros(shape, dtype)
    return op(*nonempty) if len(nonempty) > 1 else nonempty[0]
