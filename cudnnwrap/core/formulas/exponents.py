"""Scaling by powers of two, which rounds nothing, so that no intermediate leaves the range."""

import math
from typing import Any

import numpy as np

from cudnnwrap.core.expr.operand import Operand, apply, where


def exponent_of(x: Operand) -> Any:
    """The whole number nearest to `log2(abs(x))`, as a float; 0 for 0, infinity and NaN."""
    size = abs(x.detach())
    return apply("rint", apply("log2", where((size > 0) & (size < math.inf), size, 1)))


def scaled(x: Operand, exponent: Operand) -> Any:
    """`x * 2**exponent`, in three steps, since that power may not fit where the product does."""
    limit = -3 * int(np.finfo(exponent.dtype.dtype).minexp)
    exponent = apply("minimum", apply("maximum", exponent, -limit), limit)
    third = apply("rint", exponent / 3)
    step = apply("exp2", third)
    return x * step * step * apply("exp2", exponent - 2 * third)
