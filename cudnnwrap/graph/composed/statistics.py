"""Reductions. Each takes sorted axes, and keeps them with one element."""

import math
from collections.abc import Callable
from typing import Any

from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import ArgumentTypeError
from cudnnwrap.core.expr.operand import apply, where, widened
from cudnnwrap.core.formulas.pooling import first_maximum
from cudnnwrap.graph.composed.basic import floating
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops import scan
from cudnnwrap.graph.ops.elementwise import positions
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.ops.reduction import broadcast_to, counting_type, drop_axes
from cudnnwrap.graph.ops.slicing import along

Axes = tuple[int, ...]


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
    wide = widened(x := floating(x))
    centred = wide - mean(wide, axes)
    squares = apply("_real", centred * apply("conj", centred))
    result = squares.reduce("sum", axes) / max(_count(x, axes) - ddof, 0)
    if root:  # of equal values, the derivative counts as 0
        flat = apply("equal", result, 0)
        result = where(flat, 0, apply("sqrt", where(flat, 1, result)))
    return result.astype(x.dtype.real)


def product(x: Node, axes: Axes) -> Any:
    """By halves, so that every derivative is exact where some factors are zero."""
    result = widened(x := _counting(x))
    for axis in axes:
        kept = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
        odd_ones = broadcast_to(x.constant(1, result.dtype), kept)
        while half := result.shape[axis] // 2:
            if result.shape[axis] % 2:
                odd_ones = odd_ones * along(result, axis, slice(-1, None))
            result = along(result, axis, slice(half)) * along(result, axis, slice(half, 2 * half))
        result = result * odd_ones if result.shape[axis] else odd_ones
    return result.astype(x.dtype)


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
