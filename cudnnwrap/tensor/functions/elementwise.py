"""Elementwise functions that are composed of the table's rows. They also work on symbols."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from cudnnwrap.base.arguments import integer, number
from cudnnwrap.base.enums import DataType
from cudnnwrap.ir.expr.operand import Operand
from cudnnwrap.ir.expr.promotion import NUMBERS, plain
from cudnnwrap.ir.expr.special_types import on_parts
from cudnnwrap.ir.formulas import floats
from cudnnwrap.tensor.functions import ufuncs
from cudnnwrap.tensor.functions.operands import run_formula
from cudnnwrap.tensor.functions.ufuncs import rint, where
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, elementwise

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# The array API standard's names, which NumPy also has.
acos, asin, atan, atan2 = ufuncs.arccos, ufuncs.arcsin, ufuncs.arctan, ufuncs.arctan2
acosh, asinh, atanh = ufuncs.arccosh, ufuncs.arcsinh, ufuncs.arctanh
bitwise_left_shift, bitwise_right_shift = ufuncs.left_shift, ufuncs.right_shift
bitwise_invert, pow = ufuncs.invert, ufuncs.power


def _operand(x: Any, *others: Any) -> Tensor:
    """`x` as a tensor. A formula's symbol passes, since it has the same operators."""
    return x if isinstance(x, Operand) else as_tensor(x, context_of(others))  # type: ignore[return-value]


def positive(x: ArrayLike) -> Tensor:
    """`+x`: the same values. Of a variable, they are those that it has now.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.
    """
    return x._current() if isinstance(x, Tensor) else _operand(x)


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
        x: A tensor, or anything that `cw.tensor` takes. Both parts of a complex one are rounded.
        decimals: How many places to keep after the point. -1 rounds to tens.

    Returns:
        A tensor of `x`'s shape and type.

    Example:
        >>> cw.round([0.5, 1.5, 2.6]).tolist()
        [0.0, 2.0, 3.0]
    """
    x = _operand(x)
    scale = 10.0 ** integer(decimals, "decimals")
    if not decimals or (decimals > 0 and not x.dtype.is_inexact):
        return rint(x)
    if x.dtype.is_complex:
        return on_parts(lambda part: round(part, decimals), x)  # type: ignore[no-any-return]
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
    return run_formula(floats.is_infinite, x)


def isfinite(x: ArrayLike) -> Tensor:
    """True for each element that is neither infinite nor NaN.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.

    Returns:
        A bool tensor of `x`'s shape.
    """
    return run_formula(floats.is_finite, x)


def signbit(x: ArrayLike) -> Tensor:
    """True for each element that is negative, which includes -0.0.

    Args:
        x: A real tensor, or anything that `cw.tensor` takes.

    Returns:
        A bool tensor of `x`'s shape.

    Example:
        >>> cw.signbit([-0.0, 0.0, -2.0]).tolist()
        [True, False, True]
    """
    return run_formula(floats.signbit, x)


def nan_to_num(
    x: ArrayLike, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN and the infinities, in each part of a complex number.

    The derivative is 1 where a value is kept, and 0 where it is replaced.

    Args:
        x: A tensor, or anything that `cw.tensor` takes.
        nan: What replaces NaN.
        posinf, neginf: What replace the two infinities. None is the type's largest or least value.

    Returns:
        A tensor of `x`'s shape and type.

    Example:
        >>> cw.nan_to_num([1.0, np.nan, np.inf], posinf=9).tolist()
        [1.0, 0.0, 9.0]
    """
    given = {"nan": nan, "posinf": posinf, "neginf": neginf}
    options = {name: _replacement(value, name) for name, value in given.items()}
    return run_formula(floats.nan_to_num, x, **options)


def _replacement(value: Any, name: str) -> float | None:
    if value is None or (isinstance(value, NUMBERS) and value != value):
        return None if value is None else math.nan
    return number(value, f"nan_to_num: {name}")


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """True where `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself.

    Args:
        a, b: Tensors, arrays or numbers, which broadcast against each other.
        rtol: The tolerance relative to `b`.
        atol: The absolute tolerance.
        equal_nan: Whether NaN is close to NaN.

    Returns:
        A bool tensor of the broadcast shape.

    Example:
        >>> cw.isclose([1.0, 1.0, np.inf], [1.000001, 1.1, np.inf]).tolist()
        [True, False, True]
    """
    rtol, atol = number(rtol, "isclose: rtol", 0), number(atol, "isclose: atol", 0)
    x: Any = plain(a) if isinstance(a, NUMBERS) and not isinstance(b, NUMBERS) else _operand(a, b)
    y: Any = plain(b) if isinstance(b, NUMBERS) else _operand(b, a)
    same = elementwise("equal", x, y)
    if equal_nan:
        same |= isnan(x) & isnan(y)
    x, y = _for_differences(x), _for_differences(y)
    distance = abs(x - y)
    return same | (distance <= atol + rtol * abs(y)) & (distance < math.inf)  # type: ignore[no-any-return]


def _for_differences(x: Any) -> Any:
    """`x` in a type whose differences do not wrap, and which holds a small tolerance."""
    if not isinstance(x, Operand):
        return x
    return x.detach().astype(x.dtype.widened if x.dtype.is_inexact else DataType.FLOAT64)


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
