"""Pooling of (N, C, ...) or (C, ...). Each setting has one value for each spatial axis."""

import math

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.composed.along_axis import take_in_range
from cudnnwrap.graph.composed.basic import floating, real_floating
from cudnnwrap.graph.composed.statistics import mean
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.constants import positions
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.ops.reduction import counting_type, drop_axes
from cudnnwrap.graph.ops.windows import windows
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.ir.formulas.pooling import WindowAxis, first_maximum, unless_padding

_LEAST_INT64 = -(1 << 63)


@composite
def max_pool(
    x: Node,
    *,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    ceil_mode: bool,
    return_indices: bool,
) -> Node | tuple[Node, Node]:
    window_axes = _window_axes(x, kernel_size, stride, padding, dilation, ceil_mode)
    return _window_maxima(x, window_axes, return_indices)


def _window_maxima(
    x: Node, window_axes: tuple[WindowAxis, ...], return_indices: bool
) -> Node | tuple[Node, Node]:
    if x.dtype.is_inexact:
        values = windows(real_floating(x, "max_pool"), window_axes, -math.inf)
    elif x.dtype is DataType.UINT64:
        values = windows(x, window_axes, 0)
    else:
        values = windows(x.astype(DataType.INT64), window_axes, _LEAST_INT64)
    axes = tuple(range(x.ndim, values.ndim))
    count = math.prod(window_axis.taps for window_axis in window_axes)
    largest, taps = values.reduce("max", axes), positions(values.shape, axes, counting_type(count))
    # The gradient goes to each window's first maximum that is not padding.
    index = tuple(positions(values.shape, [axis], DataType.INT32) for axis in range(values.ndim))
    on_input = unless_padding(window_axes, index, taps, count)
    first = first_maximum(values, largest, on_input, count, axes)
    is_first = apply("equal", taps, first)
    chosen = with_derivative(largest, [values], lambda g: [where(is_first, g, 0)])
    y = drop_axes(chosen, axes).astype(x.dtype)
    return (y, _tap_indices(drop_axes(first, axes), window_axes)) if return_indices else y


def _tap_indices(taps: Node, window_axes: tuple[WindowAxis, ...]) -> Node:
    """For the row-major number of one tap in each window, that of its element in its channel."""
    taps, terms, step = taps.astype(DataType.INT64), [], 1
    for axis, window_axis in zip(reversed(range(taps.ndim)), reversed(window_axes)):
        window = positions(taps.shape, [axis], DataType.INT64)
        terms.append(window_axis.source(window, taps % window_axis.taps)[0] * step)
        taps, step = taps // window_axis.taps, step * window_axis.extent
    indices: Node = sum(terms[1:], terms[0])
    return indices


@composite
def avg_pool(
    x: Node,
    *,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Node:
    window_axes = _window_axes(x, kernel_size, stride, padding, (1,) * len(stride), ceil_mode)
    x = floating(x)
    axes = tuple(range(x.ndim, x.ndim + len(window_axes)))
    total = drop_axes(windows(widened(x), window_axes, 0).reduce("sum", axes), axes)
    divisor = divisor_override
    if divisor is None:
        numbers = [
            positions(total.shape, [axis - len(window_axes)], DataType.INT32) for axis in axes
        ]
        divisor = math.prod(
            s.taps_inside(n, count_include_pad) for s, n in zip(window_axes, numbers)
        )
    result: Node = total / divisor
    return result.astype(x.dtype)


@composite
def adaptive_avg_pool(x: Node, *, output_size: tuple[int | None, ...]) -> Node:
    """None in `output_size` leaves an axis as it is."""
    extents = _spatial_extents(x, len(output_size))
    pairs = [(extent, size or extent) for extent, size in zip(extents, output_size)]
    first, x = x.ndim - len(pairs), floating(x)
    y = widened(x)
    if all(extent % size == 0 for extent, size in pairs):
        # The windows tile the input, so a reshape gives each an axis of its own.
        split = reshape(y, x.shape[:first] + sum(((size, n // size) for n, size in pairs), ()))
        y = mean(split, axes=tuple(range(first + 1, split.ndim, 2)), keepdims=False)
    else:
        for axis, (_, size) in enumerate(pairs, first):
            y = _means_of_uneven_windows(y, axis, size)
    return y.astype(x.dtype)


def _means_of_uneven_windows(x: Node, axis: int, size: int) -> Node:
    sources, start, end = _uneven_windows(x.shape[axis], size)
    trailing = (1,) * (x.ndim - axis - 1)
    values = gather(x, axis, [apply("minimum", sources, end - 1)])
    inside = reshape(sources < end, (*sources.shape, *trailing))
    total = where(inside, values, 0).reduce("sum", (axis + 1,))
    return drop_axes(total / reshape(end - start, (size, 1, *trailing)), (axis + 1,))


def _uneven_windows(extent: int, size: int) -> tuple[Node, Node, Node]:
    """A row of positions for each window, which may go past its end; and its start and end.

    Window i is from floor(i * extent / size) to below ceil((i + 1) * extent / size).
    """
    longest = -(-extent // size) + 1
    window, tap = (positions((size, longest), [n], DataType.INT64) for n in (0, 1))
    start, end = window * extent // size, ((window + 1) * extent + size - 1) // size
    return start + tap, start, end


@composite
def adaptive_max_pool(
    x: Node, *, output_size: tuple[int | None, ...], return_indices: bool
) -> Node | tuple[Node, Node]:
    """None in `output_size` leaves an axis as it is."""
    extents = _spatial_extents(x, len(output_size))
    sizes = tuple(size or extent for extent, size in zip(extents, output_size))
    if all(extent % size == 0 for extent, size in zip(extents, sizes)):
        tiles = (WindowAxis.over(n, n // m, n // m, 0, 1, False) for n, m in zip(extents, sizes))
        return _window_maxima(x, tuple(tiles), return_indices)

    # One axis is pooled at a time, so that the pass over all of x gathers whole rows.
    leading, count = x.shape[: -len(sizes)], math.prod(extents)
    largest, first = x.detach(), None
    for axis, (extent, size) in enumerate(zip(extents, sizes), len(leading)):
        sources, _, end = _uneven_windows(extent, size)
        sources = apply("minimum", sources, end - 1)  # a short window repeats its last tap
        values, taps = gather(largest, axis, [sources]), (axis + 1,)
        indices = reshape(sources, (*sources.shape, *[1] * (x.ndim - axis - 1)))
        if first is not None:
            indices = gather(first, axis, [sources]).astype(DataType.INT64) * extent + indices
        largest = values.reduce("max", taps)
        first = first_maximum(values, largest, indices.astype(counting_type(count)), count, taps)
        largest, first = drop_axes(largest, taps), drop_axes(first, taps)
    assert first is not None
    first = first.astype(DataType.INT64)
    flat = reshape(x, (*leading, count)), reshape(first, (*leading, math.prod(sizes)))
    taken = reshape(take_in_range(*flat, axis=len(leading)), (*leading, *sizes))
    # Only the gradient needs to know where the maxima are.
    y = with_derivative(largest, [taken], lambda g: [g])
    return (y, first) if return_indices else y


def _spatial_extents(x: Node, spatial: int) -> Shape:
    if x.ndim - spatial not in (1, 2) or not all(x.shape[-spatial:]):
        axes = ", ".join("DHW"[-spatial:])
        raise ShapeError(
            f"{spatial}-D pooling takes shape (N, C, {axes}) or (C, {axes}); got {x.shape}"
        )
    return x.shape[-spatial:]


def _window_axes(
    x: Node, kernel_size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
) -> tuple[WindowAxis, ...]:
    """The geometry of the windows along each spatial axis."""
    axes = zip(_spatial_extents(x, len(stride)), kernel_size, stride, padding, dilation)
    return tuple(WindowAxis.over(*settings, ceil_mode) for settings in axes)
