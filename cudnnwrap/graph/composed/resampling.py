"""Changing the size of pictures, with PyTorch's sampling positions."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.composed.basic import floating, on_axis
from cudnnwrap.graph.composed.filters import antialiased_weight, neighbour_weights
from cudnnwrap.graph.composed.shaping import repeated
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.constants import positions
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import reshape, transpose
from cudnnwrap.graph.ops.reduction import drop_axes
from cudnnwrap.ir.expr.operand import apply, times_mask, where, widened

_SMALL_PICTURE = 128
"""Up to this output height plus width, PyTorch uses another kernel, whose rounding we copy."""
_MOST_GATHERED = 10
"""If more outputs than this read one input, a scatter is quicker for the gradient than gathers."""
_LONGEST_GATHERED_AXIS = 1 << 22
"""On a longer output axis, float32 positions can be off by one, so gathers could miss an output."""

Neighbours = list[tuple[Node, Node]]
"""For each output, the position and the weight of each input around it."""


@composite
def interpolate(
    x: Node,
    *,
    size: Shape,
    scale_factor: tuple[float, ...] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Node:
    """`size` is the result's. If it came from a `scale_factor`, that spaces the samples."""
    # A step is the distance between neighbouring outputs, in input elements.
    if align_corners:
        steps = [(n - 1) / (m - 1) if m > 1 else 0.0 for n, m in zip(x.shape[2:], size)]
    elif scale_factor is None:
        steps = [n / m for n, m in zip(x.shape[2:], size)]
    else:
        steps = [1 / factor for factor in scale_factor]
    if mode == "nearest":
        return _nearest(x, size, steps)
    x = floating(x)
    y, is_cubic = widened(x), mode == "bicubic"
    for axis, (extent, step) in enumerate(zip(size, steps), 2):
        # PyTorch leaves an axis alone that keeps its length: in the other modes whatever the step.
        if extent == y.shape[axis] and (step == 1 or antialias or not is_cubic):
            continue
        if antialias:
            y = _antialiased_along(y, axis, extent, step, is_cubic)
        else:
            y = _blended_along(y, axis, extent, step, 0.0 if align_corners else 0.5, is_cubic)
    return y.astype(x.dtype)


def _nearest(x: Node, sizes: Shape, steps: list[float]) -> Node:
    real = DataType.FLOAT64 if x.dtype is DataType.FLOAT64 else DataType.FLOAT32
    if x.ndim == 4 and sum(sizes) <= _SMALL_PICTURE:
        # That kernel works in float32, and ignores the factor where the size stays or doubles.
        real, axes = DataType.FLOAT32, zip(x.shape[2:], sizes, steps)
        steps = [n / m if m in (n, 2 * n) else step for n, m, step in axes]
    repeats = tuple(size // extent for extent, size in zip(x.shape[2:], sizes))
    if all(count and step == 1 / count for count, step in zip(repeats, steps)):
        return repeated(x, whole=(1,) * x.ndim, each=(1, 1, *repeats))
    for axis, (size, step) in enumerate(zip(sizes, steps), 2):
        x = _nearest_along(x, axis, size, step, real)
    return x


def _nearest_along(x: Node, axis: int, size: int, step: float, real: DataType) -> Node:
    extent = x.shape[axis]

    def neighbours(outputs: Node) -> Neighbours:
        source = (outputs.astype(real) * step).astype(DataType.FLOAT32).astype(DataType.INT64)
        return [(apply("minimum", source, extent - 1), source.constant(1, DataType.FLOAT32))]

    ((sources, _),) = neighbours(positions((size,), [0], DataType.INT64))
    y = gather(x, axis, [sources])
    if not x.dtype.is_inexact:
        return y
    return _with_gathered_gradient(y, x, axis, neighbours, step, lambda at: at / step - 0.5, 0.5)


def _blended_along(
    x: Node, axis: int, size: int, step: float, centre: float, is_cubic: bool
) -> Node:
    """Resizes one axis. Element i stands for the coordinate `i + centre`."""
    extent, real, radius = x.shape[axis], x.dtype.real, 1 + is_cubic

    def neighbours(outputs: Node) -> Neighbours:
        source = (outputs.astype(real) + centre) * step - centre
        source = source if is_cubic else apply("maximum", source, 0)
        below = (apply("floor", source) if is_cubic else source).astype(DataType.INT64)
        weights = neighbour_weights(source - below, is_cubic)
        return [(_clamped(below + n, extent - 1), weight) for n, weight in weights.items()]

    reads = neighbours(positions((size,), [0], DataType.INT64))
    y = _total(gather(x, axis, [at]) * on_axis(weight, axis, x.ndim) for at, weight in reads)

    def first_reader(inputs: Node) -> Any:
        return (inputs + (centre - radius)) / (step or math.inf) - centre

    return _with_gathered_gradient(y, x, axis, neighbours, step, first_reader, radius)


def _with_gathered_gradient(
    y: Node,
    x: Node,
    axis: int,
    neighbours: Callable[[Node], Neighbours],
    step: float,
    first_reader: Callable[[Node], Any],
    radius: float,
) -> Node:
    """y, for which each input gathers from the outputs near it, where the chain rule would scatter.

    An input is read by the outputs within `radius` of it, from about `first_reader` on.
    """
    extent, size = x.shape[axis], y.shape[axis]
    readers = min(math.ceil(2 * radius / step) + 2, size) if step else size  # 2 allow for rounding
    if readers > _MOST_GATHERED * max(radius, 1) or size > _LONGEST_GATHERED_AXIS:
        return y

    def along(vector: Node) -> Node:
        return on_axis(vector, axis, x.ndim)

    def gradient(g: Node) -> list[Node]:
        inputs, terms = positions((extent,), [0], DataType.INT64), []
        first = _clamped(first_reader(inputs.astype(DataType.FLOAT64)), size - readers)
        for outputs in (first.astype(DataType.INT64) + n for n in range(readers)):
            reads = [(apply("equal", at, inputs), weight) for at, weight in neighbours(outputs)]
            share = _total(where(is_read, weight, 0) for is_read, weight in reads)
            is_read = along(functools.reduce(operator.or_, (is_read for is_read, _ in reads)))
            terms.append(where(is_read, widened(gather(g, axis, [outputs])) * along(share), 0))
        return [_total(terms).astype(g.dtype)]

    return with_derivative(y, [x], gradient)


def _antialiased_along(x: Node, axis: int, size: int, step: float, is_cubic: bool) -> Node:
    """Resizes one axis as Pillow does: to shrink, the filter widens until it covers every input."""
    extent, real, widening = x.shape[axis], x.dtype.real, max(step, 1)
    radius = (1 + is_cubic) * widening

    def weight(outputs: Node, inputs: Node) -> Node:
        centres = (outputs.astype(DataType.FLOAT64) + 0.5) * step - 0.5
        distance = (abs(inputs.astype(DataType.FLOAT64) - centres) / widening).astype(real)
        result: Node = antialiased_weight(distance, is_cubic)
        return result

    outputs, inputs = _nearby(size, extent, step, radius)
    weights = weight(outputs, inputs)
    totals = weights.reduce("sum", (0,))

    def gradient(g: Node) -> list[Node]:
        inputs, outputs = _nearby(
            extent, size, 1 / step if step else 0, radius / (step or 1 / size)
        )
        shares = weight(outputs, inputs) / gather(reshape(totals, (size,)), 0, [outputs])
        return [_weighted_sums(g, axis, outputs, shares)]

    return with_derivative(_weighted_sums(x, axis, inputs, weights / totals), [x], gradient)


def _nearby(count: int, extent: int, step: float, radius: float) -> tuple[Node, Node]:
    """A row of `count` numbers; and for each, a column of all of `extent` that are near it.

    The centre of element i is at `(i + 0.5) * step` on the other axis.
    """
    width = min(math.floor(2 * radius) + 1, extent)
    own, tap = (positions((width, count), [n], DataType.INT64) for n in (1, 0))
    first = apply("ceil", (own.astype(DataType.FLOAT64) + 0.5) * step - (0.5 + radius))
    return own, _clamped(first, extent - width).astype(DataType.INT64) + tap


def _weighted_sums(x: Node, axis: int, columns: Node, weights: Node) -> Node:
    """Along `axis`, one element for each column of positions in x."""
    weights = reshape(weights, (*weights.shape, *[1] * (x.ndim - axis - 1)))
    terms = times_mask(gather(x, axis, [columns]), weights)
    return drop_axes(terms.reduce("sum", (axis,)), (axis,))


def _clamped(x: Node, most: int) -> Node:
    result: Node = apply("minimum", apply("maximum", x, 0), most)
    return result


def _total(terms: Iterable[Node]) -> Node:
    return functools.reduce(operator.add, terms)


@composite
def pixel_shuffle(x: Node, *, upscale_factor: int) -> Node:
    r = upscale_factor
    if x.ndim < 3 or x.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle by {r} takes (..., C * {r * r}, H, W); got {x.shape}")
    leading, channels, (height, width) = x.shape[:-3], x.shape[-3] // (r * r), x.shape[-2:]
    blocks = reshape(x, (math.prod(leading), channels, r, r, height, width))
    interleaved = transpose(blocks, (0, 1, 4, 2, 5, 3))
    return reshape(interleaved, (*leading, channels, height * r, width * r))


@composite
def pixel_unshuffle(x: Node, *, downscale_factor: int) -> Node:
    r = downscale_factor
    if x.ndim < 3 or x.shape[-2] % r or x.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle by {r} takes (..., C, H * {r}, W * {r}); got {x.shape}")
    leading, channels, height, width = x.shape[:-3], x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    blocks = reshape(x, (math.prod(leading), channels, height, r, width, r))
    gathered = transpose(blocks, (0, 1, 3, 5, 2, 4))
    return reshape(gathered, (*leading, channels * r * r, height, width))
