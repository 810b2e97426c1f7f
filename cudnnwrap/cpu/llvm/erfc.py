"""`erfc` for float32, inline, within a few units in the last place.

GELU calls it, and glibc's vector version is several times slower, since it looks up tables.
"""

import functools
import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from cudnnwrap.cpu.llvm.builder import IRValue
from cudnnwrap.cpu.llvm.exp import scaled_exp

_VANISHES = 10.25
"""Beyond this, erfc rounds to 0."""
_MIDDLE = 2.0
"""The x that the polynomial's variable maps to 0."""
_DEGREE = 10
_DOUBLINGS = 32
"""The exponential is scaled by 2**32, so that it is never subnormal, and the polynomial by the
inverse of that."""


def erfc(x: IRValue) -> IRValue:
    """For `a = abs(x)` it is `exp(-a**2) / (a + 2)` times a polynomial in `(a - 2) / (a + 2)`."""
    code = x.code
    a = code.call(f"llvm.fabs.{x.suffix}", "float", x.lanes, x)
    a = (a > _VANISHES).select(_VANISHES, a)
    inverse = code.constant(1, "float", x.lanes) / (a + _MIDDLE)
    ratio = (a - _MIDDLE) * inverse
    highest, *others = _coefficients()
    series = code.constant(highest, "float", x.lanes)
    for coefficient in others:
        series = code.multiply_add(series, ratio, coefficient)
    series = series * inverse
    # The exponential would magnify the rounding of the square, so that is taken out again.
    exponent = a * (a * -1.0)
    series = code.multiply_add(series * -1.0, code.multiply_add(a, a, exponent), series)
    tail = series * scaled_exp(exponent, _DOUBLINGS)
    result: IRValue = (x < 0).select(code.multiply_add(tail, -1.0, 2.0), tail)
    return result


@functools.cache
def _coefficients() -> list[float]:
    """Those of the polynomial that is exact at Chebyshev's points, the highest first."""

    def exact(ratio: float) -> float:
        a = _MIDDLE * (1 + ratio) / (1 - ratio)
        return math.erfc(a) * math.exp(a * a) * (a + _MIDDLE)

    domain = [-1, (_VANISHES - _MIDDLE) / (_VANISHES + _MIDDLE)]
    fitted = Chebyshev.interpolate(np.vectorize(exact), _DEGREE, domain)
    return [
        math.ldexp(np.float32(c), -_DOUBLINGS) for c in fitted.convert(kind=Polynomial).coef[::-1]
    ]
