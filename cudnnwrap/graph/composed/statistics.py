"""Reductions. Each takes sorted axes, and keeps them with one element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.graph.composed.basic import floating
from cudnnwrap.graph.derivatives import pull_back, with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops import scan
from cudnnwrap.graph.ops.elementwise import positions
from cudnnwrap.graph.ops.layout import part, reshape
from cudnnwrap.graph.ops.reduction import broadcast_to, counting_type, drop_axes
from cudnnwrap.graph.ops.slicing import along, concatenate
from cudnnwrap.ir.expr.operand import apply, times_mask, where, widened
from cudnnwrap.ir.formulas.exponents import exponent_of, scaled, split
from cudnnwrap.ir.formulas.pooling import first_maximum

Axes = tuple[int, ...]
_MOST_FACTORS = 32
"""So many mantissas are multiplied before the product is brought near 1 again."""


def reduction(
    x: Node, *, kind: Callable[..., Node], axes: Axes, keepdims: bool, **more: Any
) -> Node:
    result = kind(x, axes, **more)
    return result if keepdims else drop_axes(result, axes)


def _count(x: Node, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _counting(x: Node) -> Node:
    return x if x.dtype.is_inexact else x.astype(DataType.INT64)


def _ordered(x: Node) -> Node:
    if x.dtype.is_complex:
        raise ArgumentTypeError(f"{x.dtype} values have no order; take their abs or real first")
    return x


def total(x: Node, axes: Axes) -> Node:
    return _counting(x).reduce("sum", axes)


def mean(x: Node, axes: Axes) -> Any:
    x = floating(x)
    return (widened(x).reduce("sum", axes) / _count(x, axes)).astype(x.dtype)


def variance(x: Node, axes: Axes, ddof: float, root: bool) -> Any:
    """Of values that are moved near 0 and scaled near 1, so that no square leaves the range."""
    wide = widened(x := floating(x))
    parts = [part(wide, False), part(wide, True)] if x.dtype.is_complex else [wide]
    scale: Any = 1
    if _count(x, axes):
        parts, sizes = zip(*(_near_zero(each, axes) for each in parts))  # type: ignore[assignment]
        limit = -int(np.finfo(parts[0].dtype.dtype).minexp)
        exponent = exponent_of(apply("maximum", sizes[0], sizes[-1]))
        scale = apply("exp2", -apply("minimum", apply("maximum", exponent, -limit), limit))
    first, *others = ((each * scale).reduce("m2", axes) for each in parts)
    squares, divisor = sum(others, first), max(_count(x, axes) - ddof, 0)
    if not root:
        return (squares / scale / divisor / scale).astype(x.dtype.real)
    result = squares / divisor
    flat = apply("equal", result, 0)  # of equal values, the derivative counts as 0
    return (where(flat, 0, apply("sqrt", where(flat, 1, result))) / scale).astype(x.dtype.real)


def _near_zero(x: Node, axes: Axes) -> tuple[Node, Node]:
    """x, shifted so that its range includes 0, and its largest magnitude then."""
    low, high = smallest(x.detach(), axes), largest(x.detach(), axes)
    shift = apply("maximum", low, apply("minimum", high, 0))
    return x - shift, apply("maximum", high - shift, shift - low)


def product(x: Node, axes: Axes) -> Any:
    """Mantissas and exponents are kept apart, so that only the result can leave the range."""
    if not x.dtype.is_inexact:
        return _by_halves(_counting(x), axes)[0]
    wide = widened(x)
    mantissas, exponents = split(wide)
    mantissa, carried = _by_halves(mantissas, axes)
    exponent = exponents.reduce("sum", axes) + carried

    def gradient(g: Node) -> list[Node]:
        size = exponent_of(g)
        (others,) = pull_back(
            lambda each: _by_halves(each, axes)[:1], [mantissas], [scaled(g, -size)], [True]
        )
        return [scaled(others, exponent - exponents + size)]

    return with_derivative(scaled(mantissa, exponent), [wide], gradient).astype(x.dtype)


def _by_halves(x: Node, axes: Axes) -> tuple[Node, Any]:
    """The product of integers, or of floats near 1 with the power of two that was taken out.

    Multiplying halves keeps every derivative exact where some factors are zero.
    """
    carried: Any = 0
    factors = 1
    for axis in axes:
        while (length := x.shape[axis]) > 1:
            x, factors = _halves_multiplied(x, axis), factors * 2
            if x.dtype.is_inexact and factors == _MOST_FACTORS:
                x, exponents = split(x)
                carried, factors = exponents.reduce("sum", axes) + carried, 1
        if not length:
            x = broadcast_to(x.constant(1, x.dtype), _with_extent(x, axis, 1))
    return x, carried


def _halves_multiplied(x: Node, axis: int) -> Any:
    half, odd = divmod(x.shape[axis], 2)
    ones = broadcast_to(x.constant(1, x.dtype), _with_extent(x, axis, odd))
    first = along(x, axis, slice(half + odd))
    second = concatenate(along(x, axis, slice(half + odd, None)), ones, axis=axis)
    if not x.dtype.is_float:
        return first * second

    def gradient(g: Node) -> list[Node]:
        # Joined, since padding each half with zeros, as a slice's derivative does, is slow.
        of_second = along(times_mask(first, g), axis, slice(half))
        return [concatenate(times_mask(second, g), of_second, axis=axis)]

    return with_derivative(first * second, [x], gradient)


def _with_extent(x: Node, axis: int, extent: int) -> Axes:
    return (*x.shape[:axis], extent, *x.shape[axis + 1 :])


def largest(x: Node, axes: Axes) -> Node:
    return _ordered(x).reduce("max", axes)


def smallest(x: Node, axes: Axes) -> Node:
    return _ordered(x).reduce("min", axes)


def position_of(x: Node, axes: Axes, extreme: Callable[[Node, Axes], Node]) -> Any:
    numbers = positions(x.shape, axes, counting_type(count := _count(x, axes)))
    return first_maximum(x, extreme(x, axes), numbers, count, axes).astype(DataType.INT64)


def any_true(x: Node, axes: Axes) -> Node:
    return x.astype(DataType.BOOL).reduce("sum", axes)


def all_true(x: Node, axes: Axes) -> Node:
    return ~any_true(~x.astype(DataType.BOOL), axes)


def logsumexp(x: Node, axes: Axes) -> Any:
    wide = widened(x := floating(_ordered(x)))
    top = largest(wide.detach(), axes) if _count(x, axes) else x.constant(0, wide.dtype)
    shift = where(abs(top) < math.inf, top, 0)
    return (apply("log", apply("exp", wide - shift).reduce("sum", axes)) + shift).astype(x.dtype)


def cumsum(x: Node, *, axis: int | None) -> Node:
    return scan.cumsum(_counting(reshape(x, (x.size,)) if axis is None else x), axis or 0)
