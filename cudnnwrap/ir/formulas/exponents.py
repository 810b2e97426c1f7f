"""Exact scaling by powers of two, which keeps intermediate values from overflowing."""

import math
from typing import Any

import numpy as np

from cudnnwrap.ir.expr.operand import Operand, apply, where


def _log2(x: Operand) -> Any:
    """`log2(abs(x))` without a derivative; 0 for 0, infinity and NaN."""
    size = abs(x.detach())
    return apply("log2", where((size > 0) & (size < math.inf), size, 1))


def exponent_of(x: Operand) -> Any:
    """The whole number nearest to `log2(abs(x))`, as a float; 0 for 0, infinity and NaN."""
    return apply("rint", _log2(x))


def split(x: Operand) -> tuple[Any, Any]:
    """A mantissa from 0.5 to 2 and an even exponent, unless x is 0, infinite or NaN."""
    half = apply("rint", _log2(x) / 2)
    step = apply("exp2", -half)
    return x * step * step, half + half


def scaled(x: Operand, exponent: Operand) -> Any:
    """`x * 2**exponent`, in three steps, since that power may not fit where the product does."""
    limit = -3 * int(np.finfo(exponent.dtype.dtype).minexp)
    exponent = apply("minimum", apply("maximum", exponent, -limit), limit)
    third = apply("rint", exponent / 3)
    step = apply("exp2", third)
    return x * step * step * apply("exp2", exponent - 2 * third)
