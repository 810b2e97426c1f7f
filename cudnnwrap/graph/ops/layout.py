"""Ops that change no value: reshaping, transposing, and copying into another layout."""

import math
from collections.abc import Sequence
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
from cudnnwrap.graph.node import Batch, Cotangents, Node, Op, ValueType
from cudnnwrap.graph.op_kinds import FusibleOp, Index, LayoutHint, Read, View
from cudnnwrap.ir.expr.scalar import ZERO, Expr


def _after_batch(order: Order) -> Order:
    return (0, *(axis + 1 for axis in order))


class MatchesLayout(Op):
    """An op that `WithLayoutOf` can ask for a layout."""

    def in_layout(self, layout: TensorDescriptor, *inputs: Node) -> Node:
        """The op on `inputs`, in the order of `layout` as far as that is worth having."""
        raise NotImplementedError


@dataclass(frozen=True)
class WithLayoutOf(LayoutHint):
    """`op` on all inputs but the last, laid out like the last, whose values are never read.

    Derivatives use it: a gradient is mostly read beside its value, which is fast in one order.
    """

    op: MatchesLayout

    def infer(self, *inputs: Node) -> ValueType:
        return self.op.infer(*inputs[:-1])

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [*self.op.vjp(self.op(*node.inputs[:-1]), g), None]

    def resolve(self, *inputs: Node) -> Node:
        return self.op.in_layout(inputs[-1].descriptor, *inputs[:-1])


@dataclass(frozen=True)
class Copy(FusibleOp, MatchesLayout):
    """The same values, dense in `order`, which by default is row-major."""

    order: Order | None = None

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [laid_out_like(g, node.inputs[0])]

    def batch(self, node: Node, batch: Batch) -> Node:
        return Copy(self.order and _after_batch(self.order))(*batch.inputs)

    def layout(self, node: Node) -> TensorDescriptor:
        return dense(node.shape, node.dtype, self.order)

    def in_layout(self, layout: TensorDescriptor, *inputs: Node) -> Node:
        return packed(inputs[0], layout.order) if layout.is_dense else inputs[0]

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        return read(node.inputs[0], index)


def copy(x: Node, order: Order | None = None) -> Node:
    return Copy(order or tuple(range(x.ndim)))(x)


def laid_out_like(x: Node, model: Node) -> Node:
    """x, copied into the order of `model` if that is dense and x is in another."""
    return WithLayoutOf(Copy())(x, model)


@dataclass(frozen=True)
class Packed(LayoutHint):
    """The same values, copied unless they are dense in `order` and aligned."""

    order: Order

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [laid_out_like(g, node.inputs[0])]

    def batch(self, node: Node, batch: Batch) -> Node:
        return Packed(_after_batch(self.order))(*batch.inputs)

    def resolve(self, *inputs: Node) -> Node:
        (x,) = inputs
        aligned = x.descriptor.alignment == dense(x.shape, x.dtype).alignment
        return x if aligned and x.descriptor.is_dense_in(self.order) else copy(x, self.order)


def packed(x: Node, order: Order | None = None) -> Node:
    """x as a library wants its operands: aligned, and dense in `order`, by default row-major."""
    return Packed(order or tuple(range(x.ndim)))(x)


@dataclass(frozen=True)
class ReshapeOp(View, MatchesLayout):
    shape: Shape

    def infer(self, *inputs: Node) -> ValueType:
        (x,) = inputs
        if any(extent < 0 for extent in self.shape) or math.prod(self.shape) != x.size:
            raise ShapeError(f"reshape: shape {x.shape} cannot become {self.shape}")
        return self.shape, x.dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        (x,) = node.inputs
        if squeezed(x.shape) == squeezed(self.shape):
            return [reshape(g, x.shape)]
        return [WithLayoutOf(ReshapeOp(x.shape))(g, x)]

    def batch(self, node: Node, batch: Batch) -> Node:
        return ReshapeOp((batch.size, *self.shape))(*batch.inputs)

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        (x,) = inputs
        if reshaped_layout(x.descriptor, self.shape) is not None:
            return [x]
        return [copy(x, _order_of_repeats(x.descriptor, self.shape))]

    def layout(self, node: Node) -> TensorDescriptor:
        layout = reshaped_layout(node.inputs[0].descriptor, self.shape)
        assert layout is not None
        return layout

    def in_layout(self, layout: TensorDescriptor, *inputs: Node) -> Node:
        order = preferred_order([layout]) if layout.is_dense else None
        return packed(self(*inputs), order) if order else self(*inputs)

    def source_index(self, node: Node, index: Index) -> Index | None:
        source = node.inputs[0].shape
        if squeezed(source) != squeezed(node.shape):
            return None
        positions = (position for position, extent in zip(index, node.shape) if extent != 1)
        return tuple(ZERO if extent == 1 else next(positions) for extent in source)


def reshape(x: Node, shape: Shape) -> Node:
    """In row-major order; one extent may be -1. It copies only where no view can do it."""
    known = -math.prod(shape)
    if shape.count(-1) == 1 and known > 0 and x.size % known == 0:
        shape = tuple(x.size // known if extent == -1 else extent for extent in shape)
    return x if shape == x.shape else ReshapeOp(shape)(x)


def batch_into_first_axis(node: Node, batch: Batch) -> Node:
    """The batching rule of an op that treats each item of its inputs' first axis by itself."""
    merged = [reshape(x, (batch.size * node.shape[0], *x.shape[2:])) for x in batch.inputs]
    return reshape(node.op(*merged), (batch.size, *node.shape))


def _order_of_repeats(source: TensorDescriptor, shape: Shape) -> Order | None:
    """If a reshape only merges each axis with repeats of it, an order that follows the source's.

    So upsampled pictures stay channels-last.
    """
    if all(source.strides):
        return None
    groups, axis = [], 0
    for extent in shape:
        first = axis
        while math.prod(source.shape[first:axis]) < extent:
            axis += 1
        steps = [source.strides[n] for n in range(first, axis) if source.shape[n] != 1]
        steps = [abs(step) for step in steps if step]
        if extent != 1 and (len(steps) != 1 or math.prod(source.shape[first:axis]) != extent):
            return None
        groups.append((-sum(steps), first, axis))
    order = [n for _, first, end in sorted(groups) for n in range(first, end)]
    return (*order, *range(axis, source.ndim))


def reshaped_layout(source: TensorDescriptor, shape: Shape) -> TensorDescriptor | None:
    """The layout of a view of `source` in another shape, if there is one."""
    if not source.size:
        return strided(shape, source.dtype, dense(shape, source.dtype).strides, source.alignment)
    old_axes = [(n, stride) for n, stride in zip(source.shape, source.strides) if n != 1]
    # From the innermost axis, old axes are merged into a run of evenly spaced elements, and each
    # new axis takes its extent from that run.
    strides, run_length, run_stride = [], 1, 1
    for extent in reversed(shape):
        while run_length % extent:
            old_extent, old_stride = old_axes.pop()
            if run_length == 1:
                run_stride = old_stride
            elif old_stride != run_stride * run_length:
                return None
            run_length *= old_extent
        strides.append(run_stride)
        run_length, run_stride = run_length // extent, run_stride * extent
    return strided(shape, source.dtype, tuple(reversed(strides)), source.alignment)


@dataclass(frozen=True)
class Transpose(View):
    axes: Order

    @property
    def inverse(self) -> Order:
        return tuple(self.axes.index(axis) for axis in range(len(self.axes)))

    def infer(self, *inputs: Node) -> ValueType:
        (x,) = inputs
        if sorted(self.axes) != list(range(x.ndim)):
            raise ShapeError(f"axes {self.axes} are no permutation of the axes of shape {x.shape}")
        return tuple(x.shape[axis] for axis in self.axes), x.dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [transpose(g, self.inverse)]

    def batch(self, node: Node, batch: Batch) -> Node:
        return Transpose(_after_batch(self.axes))(*batch.inputs)

    def layout(self, node: Node) -> TensorDescriptor:
        return node.inputs[0].descriptor.transpose(*self.axes)

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(index[axis] for axis in self.inverse)


def transpose(x: Node, axes: Order | None = None) -> Node:
    """Permutes the axes. By default it reverses them."""
    axes = tuple(reversed(range(x.ndim))) if axes is None else axes
    return x if axes == tuple(range(x.ndim)) else Transpose(axes)(x)


def move_axes(x: Node, start: int, count: int, to: int) -> Node:
    """Moves `count` neighbouring axes from `start`, so that they start at `to`."""
    others = [*range(start), *range(start + count, x.ndim)]
    return transpose(x, (*others[:to], *range(start, start + count), *others[to:]))


@dataclass(frozen=True)
class ComplexPart(View):
    imaginary: bool

    def infer(self, *inputs: Node) -> ValueType:
        return inputs[0].shape, inputs[0].dtype.real

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [(g * 1j if self.imaginary else g).astype(node.inputs[0].dtype)]

    def batch(self, node: Node, batch: Batch) -> Node:
        return self(*batch.inputs)

    def layout(self, node: Node) -> TensorDescriptor:
        source = node.inputs[0].descriptor
        strides = tuple(2 * stride for stride in source.strides)
        alignment = node.dtype.itemsize if self.imaginary else source.alignment
        return strided(node.shape, node.dtype, strides, alignment)

    def byte_offset(self, node: Node) -> int:
        return node.dtype.itemsize if self.imaginary else 0


def part(z: Node, imaginary: bool) -> Node:
    """A view of the real or the imaginary parts of complex numbers."""
    return ComplexPart(imaginary)(z)
