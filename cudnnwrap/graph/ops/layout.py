"""Ops that move no value: reshaping, transposing, and copying into another layout."""

import math
from dataclasses import dataclass

from cudnnwrap.base.descriptors import (
    Order,
    Shape,
    TensorDescriptor,
    dense,
    preferred_order,
    squeezed,
    strided,
)
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.node import Cotangents, FusibleOp, Index, Node, Read, View
from cudnnwrap.ir.expr.scalar import ZERO, Expr


@dataclass(frozen=True)
class Copy(FusibleOp):
    def element(self, node: Node, index: Index, read: Read) -> Expr:
        return read(node.inputs[0], index)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        source = node.inputs[0].descriptor
        return [laid_out(g, source.order) if source.is_dense else g]


def copy(x: Node, order: Order | None = None) -> Node:
    return Node(Copy(), (x,), dense(x.shape, x.dtype, order))


def laid_out(x: Node, order: Order) -> Node:
    return x if x.descriptor.lies_in(order) else copy(x, order)


@dataclass(frozen=True)
class Reshape(View):
    def source_index(self, node: Node, index: Index) -> Index | None:
        source = node.inputs[0].shape
        if squeezed(source) != squeezed(node.shape):
            return None
        wide = (position for position, extent in zip(index, node.shape) if extent != 1)
        return tuple(ZERO if extent == 1 else next(wide) for extent in source)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        source = node.inputs[0]
        back = reshape(g, source.shape)
        order = preferred_order([source.descriptor])
        return [
            laid_out(back, order) if order and squeezed(g.shape) != squeezed(back.shape) else back
        ]


def reshape(x: Node, shape: Shape) -> Node:
    """In row-major order; one extent may be -1. Copies only where no view can do it."""
    known = -math.prod(shape)
    if shape.count(-1) == 1 and known > 0 and x.size % known == 0:
        shape = tuple(x.size // known if extent == -1 else extent for extent in shape)
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise ShapeError(f"reshape: shape {x.shape} cannot become {shape}")
    if shape == x.shape:
        return x
    strides = _reshaped_strides(x.descriptor, shape)
    if strides is None:
        return reshape(copy(x), shape)
    return Node(Reshape(), (x,), strided(shape, x.dtype, strides, x.descriptor.alignment))


def _reshaped_strides(source: TensorDescriptor, shape: Shape) -> Shape | None:
    if not source.size:
        return dense(shape, source.dtype).strides
    old = [(n, step) for n, step in zip(source.shape, source.strides) if n != 1]
    strides, left, step = [], 1, 1  # the run of evenly spaced elements that is being dealt out
    for extent in reversed(shape):
        while left % extent:
            more, stride = old.pop()
            if left == 1:
                step = stride
            elif stride != step * left:
                return None
            left *= more
        strides.append(step)
        left, step = left // extent, step * extent
    return tuple(reversed(strides))


@dataclass(frozen=True)
class Transpose(View):
    axes: Order

    @property
    def inverse(self) -> Order:
        return tuple(self.axes.index(axis) for axis in range(len(self.axes)))

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(index[axis] for axis in self.inverse)

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [transpose(g, self.inverse)]


def transpose(x: Node, axes: Order | None = None) -> Node:
    """By default, reverses the axes."""
    axes = tuple(reversed(range(x.ndim))) if axes is None else axes
    if axes == tuple(range(x.ndim)):
        return x
    return Node(Transpose(axes), (x,), x.descriptor.transpose(*axes))


@dataclass(frozen=True)
class Part(View):
    imaginary: bool

    def shift(self, node: Node) -> int:
        return self.imaginary * node.dtype.itemsize

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [(g * 1j if self.imaginary else g).astype(node.inputs[0].dtype)]


def part(z: Node, imaginary: bool) -> Node:
    """The real or the imaginary parts of complex numbers, where they lie."""
    layout, dtype = z.descriptor, z.dtype.real
    strides, alignment = tuple(2 * step for step in layout.strides), layout.alignment
    return Node(
        Part(imaginary),
        (z,),
        strided(z.shape, dtype, strides, dtype.itemsize if imaginary else alignment),
    )


def packed(x: Node, order: Order | None = None) -> Node:
    """Dense in `order`, by default row-major, and aligned, as a library wants its operands."""
    wanted = dense(x.shape, x.dtype, order)
    ready = (
        x.descriptor.lies_in(order or wanted.order) and x.descriptor.alignment == wanted.alignment
    )
    return x if ready else copy(x, order)


def move_axes(x: Node, start: int, count: int, to: int) -> Node:
    """Moves `count` neighbouring axes, so that they start at `to`."""
    others = [*range(start), *range(start + count, x.ndim)]
    return transpose(x, (*others[:to], *range(start, start + count), *others[to:]))
