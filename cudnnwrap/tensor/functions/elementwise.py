"""Elementwise functions that are composed of the table's rows. They also work on symbols."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from cudnnwrap.base.arguments import integer
from cudnnwrap.ir.expr.operand import Operand
from cudnnwrap.tensor.functions.ufuncs import (
    rint,
    where,
)
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, elementwise

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def _operand(x: Any) -> Tensor:
    """`x` as a tensor. A formula's symbol passes, since it has the same operators."""
    return x if isinstance(x, Operand) else as_tensor(x, context_of([]))  # type: ignore[return-value]


def square(x: ArrayLike) -> Tensor:
    """`x ** 2` for each element.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.

    Returns:
        A tensor of `x`'s shape and type. Integers stay integers.
    """
    return _operand(x) ** 2


def reciprocal(x: ArrayLike) -> Tensor:
    """`1 / x` for each element.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.

    Returns:
        A tensor of `x`'s shape and type, but float32 for integers, unlike NumPy's.
    """
    return elementwise("divide", 1, x)


def rsqrt(x: ArrayLike) -> Tensor:
    """`1 / sqrt(x)` for each element, which is infinite at 0.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.

    Returns:
        A tensor of `x`'s shape and type, but float32 for integers.
    """
    return reciprocal(elementwise("sqrt", x))


def round(x: ArrayLike, decimals: int = 0) -> Tensor:
    """Rounds each element. Halves go to the even neighbour, and no derivative flows.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.
        decimals: How many places to keep after the point. -1 rounds to tens.

    Returns:
        A tensor of `x`'s shape and type.

    Example:
        >>> cw.round([0.5, 1.5, 2.6]).tolist()
        [0.0, 2.0, 3.0]
    """
    x = _operand(x)
    scale = 10.0 ** integer(decimals, "decimals")
    if not decimals or (decimals > 0 and not x.dtype.is_float):
        return rint(x)
    wide = x.astype(x.dtype.widened if x.dtype.is_float else "float64")
    return (rint(wide * scale) / scale).astype(x.dtype)


def clip(
    x: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
) -> Tensor:
    """Limits each element to a range: `minimum(maximum(x, a_min), a_max)`.

    The gradient goes to `x` where it is within the range or on a limit, and to the limit elsewhere.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.
        a_min, a_max: The lower and the upper limit, which broadcast against `x`. None is no limit.
        min, max: The array API standard's names for `a_min` and `a_max`.

    Returns:
        A tensor of the broadcast shape and common type.

    Example:
        >>> cw.clip([-2, 1, 5], 0, 3).tolist()
        [0, 1, 3]
    """
    x = _operand(x)
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    if low is not None:
        x = where((x < low) | isnan(low), low, x)
    if high is not None:
        x = where((x > high) | isnan(high), high, x)
    return x


def isnan(x: ArrayLike) -> Tensor:
    """True for each element that is NaN. A complex number is NaN if either part is.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.

    Returns:
        A bool tensor of `x`'s shape, or Python's bool for a Python int or float.

    Example:
        >>> cw.isnan([1.0, np.nan]).tolist()
        [False, True]
    """
    if isinstance(x, (int, float)):
        return x != x
    return elementwise("not_equal", x, x)


def isinf(x: ArrayLike) -> Tensor:
    """True for each element that is either infinity, in either part of a complex number.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.

    Returns:
        A bool tensor of `x`'s shape.
    """
    x = _operand(x)
    if x.dtype.is_complex:
        return isinf(x.real) | isinf(x.imag)
    return elementwise("equal", abs(x * 1.0), math.inf)


def isfinite(x: ArrayLike) -> Tensor:
    """True for each element that is neither infinite nor NaN.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.

    Returns:
        A bool tensor of `x`'s shape.
    """
    x = _operand(x)
    return ~(isinf(x) | isnan(x))


def logical_not(x: ArrayLike) -> Tensor:
    """True for each element that is 0. For the bits of integers, use `~`.

    Args:
        x: A tensor of any type, or anything that `cw.tensor` takes.

    Returns:
        A bool tensor of `x`'s shape.
    """
    return elementwise("equal", x, 0)


def logical_and(x: ArrayLike, y: ArrayLike) -> Tensor:
    """True where neither `x` nor `y` is 0.

    Args:
        x, y: Tensors, arrays or numbers of any type, which broadcast against each other.

    Returns:
        A bool tensor of the broadcast shape.
    """
    return ~(logical_not(x) | logical_not(y))


def logical_or(x: ArrayLike, y: ArrayLike) -> Tensor:
    """True where `x` or `y` is not 0.

    Args:
        x, y: Tensors, arrays or numbers of any type, which broadcast against each other.

    Returns:
        A bool tensor of the broadcast shape.
    """
    return ~(logical_not(x) & logical_not(y))


def logical_xor(x: ArrayLike, y: ArrayLike) -> Tensor:
    """True where just one of `x` and `y` is 0.

    Args:
        x, y: Tensors, arrays or numbers of any type, which broadcast against each other.

    Returns:
        A bool tensor of the broadcast shape.
    """
    return logical_not(x) ^ logical_not(y)
