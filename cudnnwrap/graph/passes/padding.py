"""Pads convolutions and matrix products with zeros, to the multiple that tensor cores take."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cudnnwrap.base.descriptors import Shape, channels_last
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.ops.convolution import Convolve
from cudnnwrap.graph.ops.layout import ReshapeOp, Transpose, copy, reshape
from cudnnwrap.graph.ops.matmul import MatmulOp
from cudnnwrap.graph.ops.reduction import zeros
from cudnnwrap.graph.ops.slicing import concatenate, from_start, take_slice, with_zeros_after
from cudnnwrap.graph.passes.rewriting import Rewritten, rewrite
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.library.calls.matmul import leading_dimension

_MULTIPLE_IN_BYTES = 16
_CHANNEL_AXES = {"x": (1,), "w": (0, 1), "y": (1,), "bias": (0,)}
_LEAST_EXTENT, _LEAST_MULTIPLICATIONS = 256, 1 << 29
"""A smaller matrix product is bound by memory or by its launch, and would not repay a copy."""


def pad_channels(roots: Sequence[Node], types: frozenset[DataType]) -> list[Node]:
    """`types` run on tensor cores. The padding is written by the kernel that makes an operand."""
    if not types:
        return list(roots)
    padded_shapes = {}
    for node in ancestry(roots):
        if isinstance(node.op, Convolve) and node.dtype in types and node.op.settings.groups == 1:
            first, second, result = node.op.direction.value
            operands = list(zip([result, first, second, "bias"], [node, *node.inputs]))
            shapes = [_padded_shape(x, role) for role, x in operands]
            if shapes != [x.shape for _, x in operands]:
                padded_shapes[node] = shapes
    if not padded_shapes:
        return list(roots)

    def pad(node: Node, new: Rewritten) -> Node | None:
        if node not in padded_shapes:
            return None
        assert isinstance(node.op, Convolve)
        shape, *input_shapes = padded_shapes[node]
        inputs = map(with_zeros_after, map(new, node.inputs), input_shapes)
        y = replace(node.op, shape=shape)(*inputs)
        if shape == node.shape:
            return y
        return copy(take_slice(y, from_start(node.shape)), channels_last(node.ndim))

    return simplify(rewrite(roots, pad))


def _padded_shape(x: Node, role: str) -> Shape:
    axes = _CHANNEL_AXES[role]
    return tuple(_rounded_up(n, x.dtype) if axis in axes else n for axis, n in enumerate(x.shape))


def _rounded_up(extent: int, dtype: DataType) -> int:
    return extent + -extent % (_MULTIPLE_IN_BYTES // dtype.itemsize)


def pad_matrices(roots: Sequence[Node], types: frozenset[DataType]) -> list[Node]:
    """Pads large matrix products. Kernels read the result where it is, past the padding."""
    padded_extents = {
        node: extents
        for node in (ancestry(roots) if types else ())
        if isinstance(node.op, MatmulOp) and node.dtype in types and (extents := _extents(node))
    }
    if not padded_extents:
        return list(roots)

    def pad(node: Node, new: Rewritten) -> Node | None:
        if node not in padded_extents:
            return None
        (rows, depth, columns), (a, b, *bias) = padded_extents[node], map(new, node.inputs)
        y = node.op(
            _padded_matrix(a, (*a.shape[:-2], rows, depth)),
            _padded_matrix(b, (*b.shape[:-2], depth, columns)),
            *(with_zeros_after(x, (columns,)) for x in bias),
        )
        return y if y.shape == node.shape else copy(take_slice(y, from_start(node.shape)))

    return simplify(rewrite(roots, pad))


def _extents(product: Node) -> Shape | None:
    """The rows, depth and columns after padding, if any. Only contiguous axes need it."""
    a, b = product.inputs[:2]
    extents = (*a.shape[-2:], b.shape[-1])
    contiguous = {2, *(n + bool(leading_dimension(x.descriptor)) for n, x in enumerate((a, b)))}
    padded = tuple(
        _rounded_up(n, a.dtype) if axis in contiguous else n for axis, n in enumerate(extents)
    )
    # A test of a symbolic size narrows its template, so the constant sizes decide where they can.
    if any(type(n) is int and n < _LEAST_EXTENT for n in extents):
        return None
    if all(type(extents[axis]) is int for axis in contiguous) and padded == extents:
        return None
    is_large = math.prod((*product.shape[:-2], *extents)) >= _LEAST_MULTIPLICATIONS
    is_large = is_large and all(n >= _LEAST_EXTENT for n in extents)
    return padded if is_large and padded != extents else None


def _padded_matrix(x: Node, shape: Shape) -> Node:
    """Pads before any view, so that the kernel which computes x writes to the padded memory."""
    if x.shape == shape:
        return x
    if isinstance(x.op, Transpose):
        return x.op(_padded_matrix(x.inputs[0], tuple(shape[axis] for axis in x.op.inverse)))
    if isinstance(x.op, ReshapeOp):
        (source,) = x.inputs
        if x.shape[:-1] == shape[:-1] and source.shape[-1:] == x.shape[-1:]:
            return reshape(_padded_matrix(source, (*source.shape[:-1], shape[-1])), shape)
    axis = x.descriptor.order[-1]
    x = with_zeros_after(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
    # Along the innermost axis, a test of each position would prevent vector loads.
    margin = (*shape[:axis], shape[axis] - x.shape[axis], *shape[axis + 1 :])
    return concatenate(x, zeros(margin, x.dtype), axis=axis)
