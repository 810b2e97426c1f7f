"""Pooling."""

import math
from typing import Any

from cudnnwrap.core.arguments import Ints, integers, per_axis
from cudnnwrap.core.errors import ShapeError
from cudnnwrap.core.expr.operand import apply, where
from cudnnwrap.core.formulas.pooling import Slide, first_maximum
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.elementwise import positions
from cudnnwrap.graph.ops.reduction import counting_type, drop_axes
from cudnnwrap.graph.ops.windows import windows
from cudnnwrap.tensor.methods import floating
from cudnnwrap.tensor.tensor import Tensor, run


def max_pool2d(
    input: Any,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value of each window. Of equal values, the first gets the gradient."""
    given = (
        ("kernel_size", kernel_size, 1),
        ("stride", kernel_size if stride is None else stride, 1),
        ("padding", padding, 0),
        ("dilation", dilation, 1),
    )
    settings = [per_axis(integers(value, name, least), 2, name) for name, value, least in given]
    return run(_max_pool, input, settings=tuple(zip(*settings)), ceil_mode=bool(ceil_mode))


def _max_pool(x: Node, *, settings: tuple[tuple[int, int, int, int], ...], ceil_mode: bool) -> Node:
    if x.ndim - len(settings) not in (1, 2):
        raise ShapeError(f"max_pool2d takes shape (N, C, H, W) or (C, H, W); got {x.shape}")
    extents = x.shape[-len(settings) :]
    slides = tuple(Slide.over(n, *each, ceil_mode) for n, each in zip(extents, settings))
    values = windows(floating(x), slides, -math.inf)
    axes = tuple(range(x.ndim, values.ndim))
    count = math.prod(slide.taps for slide in slides)
    largest, taps = values.reduce("max", axes), positions(values.shape, axes, counting_type(count))
    first = first_maximum(values, largest, taps, count, axes)
    chosen = with_derivative(
        largest, [values], lambda g: [where(apply("equal", taps, first), g, 0)]
    )
    return drop_axes(chosen, axes).astype(x.dtype)
