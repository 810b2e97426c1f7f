"""Pooling of (N, C, ...) or (C, ...), over one to three spatial dimensions."""

import math
from collections.abc import Callable
from typing import Any

from cudnnwrap.base.arguments import Ints, integer, integers, per_axis
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.composed.basic import floating, real_floating
from cudnnwrap.graph.composed.statistics import mean
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.elementwise import positions
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.ops.reduction import counting_type, drop_axes
from cudnnwrap.graph.ops.windows import windows
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.ir.formulas.pooling import Slide, first_maximum, unless_padding
from cudnnwrap.tensor.tensor import Tensor, run

Settings = tuple[tuple[int, int, int, int], ...]
"""For each spatial axis: the window, the stride, the padding and the dilation."""


def _settings(
    count: int, window: Ints, stride: Ints | None, padding: Ints, dilation: Ints
) -> Settings:
    given = (
        ("kernel_size", window, 1),
        ("stride", window if stride is None else stride, 1),
        ("padding", padding, 0),
        ("dilation", dilation, 1),
    )
    return tuple(
        zip(*(per_axis(integers(x, name, least), count, name) for name, x, least in given))
    )


def _functions(count: int) -> list[Callable[..., Tensor]]:
    def max_pool(
        input: Any,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        """The largest value of each window. Of equal values, the first gets the gradient."""
        settings = _settings(count, kernel_size, stride, padding, dilation)
        return run(_max_pool, input, settings=settings, ceil_mode=bool(ceil_mode))

    def avg_pool(
        input: Any,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window."""
        settings = _settings(count, kernel_size, stride, padding, 1)
        divisor = (
            None if divisor_override is None else integer(divisor_override, "divisor_override", 1)
        )
        return run(
            _average_pool,
            input,
            settings=settings,
            ceil_mode=bool(ceil_mode),
            count_padding=bool(count_include_pad),
            divisor=divisor,
        )

    def adaptive_avg_pool(input: Any, output_size: Any) -> Tensor:
        """Means over windows that give `output_size`, in which None keeps an axis as it is."""
        given = tuple(output_size) if isinstance(output_size, (tuple, list)) else (output_size,)
        sizes = tuple(None if n is None else integer(n, "output_size", least=1) for n in given)
        return run(_adaptive_average, input, sizes=per_axis(sizes, count, "output_size"))

    functions: list[Callable[..., Tensor]] = [max_pool, avg_pool, adaptive_avg_pool]
    for function in functions:
        function.__name__ = function.__qualname__ = f"{function.__name__}{count}d"
    return functions


max_pool1d, avg_pool1d, adaptive_avg_pool1d = _functions(1)
max_pool2d, avg_pool2d, adaptive_avg_pool2d = _functions(2)
max_pool3d, avg_pool3d, adaptive_avg_pool3d = _functions(3)


def _extents(x: Node, count: int) -> tuple[int, ...]:
    if x.ndim - count not in (1, 2) or not all(x.shape[-count:]):
        axes = ", ".join("DHW"[-count:])
        raise ShapeError(
            f"{count}-D pooling takes shape (N, C, {axes}) or (C, {axes}); got {x.shape}"
        )
    return x.shape[-count:]


def _slides(x: Node, settings: Settings, ceil_mode: bool) -> tuple[Slide, ...]:
    return tuple(
        Slide.over(n, *each, ceil_mode) for n, each in zip(_extents(x, len(settings)), settings)
    )


def _max_pool(x: Node, *, settings: Settings, ceil_mode: bool) -> Node:
    slides = _slides(x, settings, ceil_mode)
    if x.dtype.is_inexact:
        values = windows(real_floating(x, "max_pool"), slides, -math.inf)
    else:
        values = windows(x.astype(DataType.INT64), slides, -(1 << 63))
    axes = tuple(range(x.ndim, values.ndim))
    count = math.prod(slide.taps for slide in slides)
    largest, taps = values.reduce("max", axes), positions(values.shape, axes, counting_type(count))
    index = tuple(positions(values.shape, [axis], DataType.INT32) for axis in range(values.ndim))
    on_input = unless_padding(slides, index, taps, count)
    is_first = apply("equal", taps, first_maximum(values, largest, on_input, count, axes))
    chosen = with_derivative(largest, [values], lambda g: [where(is_first, g, 0)])
    return drop_axes(chosen, axes).astype(x.dtype)


def _average_pool(
    x: Node, *, settings: Settings, ceil_mode: bool, count_padding: bool, divisor: Any
) -> Any:
    slides, x = _slides(x, settings, ceil_mode), floating(x)
    axes = tuple(range(x.ndim, x.ndim + len(slides)))
    total = drop_axes(windows(widened(x), slides, 0).reduce("sum", axes), axes)
    if divisor is None:
        numbers = [positions(total.shape, [axis - len(slides)], DataType.INT32) for axis in axes]
        divisor = math.prod(s.cells_inside(n, count_padding) for s, n in zip(slides, numbers))
    return (total / divisor).astype(x.dtype)


def _adaptive_average(x: Node, *, sizes: tuple[int | None, ...]) -> Any:
    extents, dtype, x = _extents(x, len(sizes)), floating(x).dtype, widened(floating(x))
    pairs = [(extent, size or extent) for extent, size in zip(extents, sizes)]
    first = x.ndim - len(sizes)
    if all(extent % size == 0 for extent, size in pairs):
        split = reshape(x, x.shape[:first] + sum(((size, n // size) for n, size in pairs), ()))
        axes = tuple(range(first + 1, split.ndim, 2))
        return drop_axes(mean(split, axes), axes).astype(dtype)
    for axis, (extent, size) in enumerate(pairs, first):
        grid, ones = (size, -(-extent // size) + 1), (1,) * (x.ndim - axis - 1)
        window, tap = (positions(grid, [n], DataType.INT64) for n in (0, 1))
        start, end = window * extent // size, ((window + 1) * extent + size - 1) // size
        values = gather(x, axis, [apply("minimum", start + tap, extent - 1)])
        total = where(reshape(start + tap < end, grid + ones), values, 0).reduce("sum", (axis + 1,))
        x = drop_axes(total / reshape(end - start, (size, 1, *ones)), (axis + 1,))
    return x.astype(dtype)
