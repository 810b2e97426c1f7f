"""Moves taps into the channels of a convolution with very few, such as a network's first.

Tensor cores sum over the channels, so three of them leave most of the work unused. A small filter
moves all its taps there (im2col). A larger one with a stride moves a stride's worth along each axis
(space to depth), and then has a stride of 1. Both may add taps of zero, so an input that is not
finite can spoil a few more outputs, as it does in cuDNN's Winograd and FFT engines.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from cudnnwrap.base.descriptors import Shape, channels_last
from cudnnwrap.base.enums import ConvolutionMode, DataType
from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.ops.convolution import Convolve
from cudnnwrap.graph.ops.layout import Copy, copy, reshape, transpose
from cudnnwrap.graph.ops.slicing import from_start, take_slice, with_zeros_after
from cudnnwrap.graph.ops.windows import windows
from cudnnwrap.graph.passes.rewriting import Rewritten, rewrite
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.ir.formulas.pooling import WindowAxis
from cudnnwrap.library.calls.convolution import ConvolutionDescriptor, Direction

_FEW_CHANNELS = 4
_MOST_FOLDED_CHANNELS = 64
_VECTOR = 8
"""Tensor cores want a multiple of this many channels, and kernels store as many at once."""


def fold_taps(roots: Sequence[Node], types: frozenset[DataType]) -> list[Node]:
    """`types` run on tensor cores."""
    blocks = {
        node: block
        for node in (ancestry(roots) if types else ())
        if isinstance(node.op, Convolve) and node.dtype in types and (block := _block(node))
    }
    if not blocks:
        return list(roots)

    def folded(node: Node, new: Rewritten) -> Node | None:
        return _folded(node, list(map(new, node.inputs)), blocks[node]) if node in blocks else None

    return simplify(rewrite(roots, folded))


def _filters(node: Node) -> Node:
    assert isinstance(node.op, Convolve)
    return node.inputs[1] if node.op.direction is Direction.FORWARD else node


def _block(node: Node) -> Shape | None:
    """The taps that join the channels, along each axis, if any do."""
    assert isinstance(node.op, Convolve)
    settings, (_, channels, *taps) = node.op.settings, _filters(node).shape
    is_plain = (
        settings.groups == max(settings.dilation) == 1
        and settings.mode is ConvolutionMode.CROSS_CORRELATION
    )
    if node.op.direction is Direction.BACKWARD_DATA or not is_plain or channels > _FEW_CHANNELS:
        return None
    channels = _padded_channels(channels)
    whole = *taps[:-1], taps[-1] + -taps[-1] % (_VECTOR // channels)
    if math.prod(taps) > 1 and math.prod(whole) * channels <= _MOST_FOLDED_CHANNELS:
        return whole
    if math.prod(taps) > 1 and tuple(taps) == settings.stride:  # patches, of which none repeats
        return settings.stride
    fits = 1 < math.prod(settings.stride) <= _MOST_FOLDED_CHANNELS // channels
    return settings.stride if fits and all(map(operator.ge, taps, settings.stride)) else None


def _padded_channels(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _folded(node: Node, inputs: Sequence[Node], block: Shape) -> Node:
    op, w = node.op, _filters(node)
    assert isinstance(op, Convolve)
    is_forward, (x, other, *bias) = op.direction is Direction.FORWARD, inputs
    outputs = (node if is_forward else other).shape[2:]
    taps = tuple(-(-n // step) for n, step in zip(w.shape[2:], block))
    channels = _padded_channels(w.shape[1])
    geometry = zip(x.shape[2:], block, op.settings.stride, op.settings.padding, outputs, taps)
    axes = [WindowAxis(n, b, s, pad, 1, count + k - 1) for n, b, s, (pad, _), count, k in geometry]
    x, settings = _as_channels(x, axes, channels), ConvolutionDescriptor().per_axis(len(block))
    if is_forward:
        axes = [WindowAxis(n, b, b, 0, 1, k) for n, b, k in zip(w.shape[2:], block, taps)]
        return replace(op, settings=settings)(x, _as_channels(other, axes, channels), *bias)
    gradient = replace(op, settings=settings, shape=(w.shape[0], x.shape[1], *taps))(x, other)
    count = len(block)
    apart = reshape(gradient, (w.shape[0], *block, channels, *taps))
    pairs = (axis for n in range(count) for axis in (count + 2 + n, 1 + n))
    extents = (k * b for k, b in zip(taps, block))
    whole = reshape(transpose(apart, (0, count + 1, *pairs)), (w.shape[0], channels, *extents))
    return copy(take_slice(whole, from_start(w.shape)), channels_last(w.ndim))


def _as_channels(x: Node, axes: Sequence[WindowAxis], channels: int) -> Node:
    """The windows of x, channels-last. Each has its taps, and within those `channels` channels."""
    while isinstance(x.op, Copy):  # the windows can read any layout
        (x,) = x.inputs
    count = len(axes)
    values = windows(with_zeros_after(x, (x.shape[0], channels, *x.shape[2:])), tuple(axes), 0)
    positions, taps = range(2, 2 + count), range(2 + count, 2 + 2 * count)
    stored = transpose(copy(values, (0, *positions, *taps, 1)), (0, *taps, 1, *positions))
    depth = channels * math.prod(axis.taps for axis in axes)
    return reshape(stored, (x.shape[0], depth, *(axis.count for axis in axes)))
