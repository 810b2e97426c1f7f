"""`exp` for float32, inline. It is within one unit in the last place.

glibc's vector version goes lane by lane for very negative inputs, which fill a masked softmax.
"""

import math

from cudnnwrap.cpu.llvm.builder import IRValue

_UNDERFLOW, _OVERFLOW = -103.97208, 89.0
"""Below the first the result rounds to 0, and above the second it is infinite."""
_FLUSHED = -88.0
"""Its power of two has a biased exponent of 0, whose bits are the number 0."""
_LN2_HIGH = 355 / 512
"""Near log(2), with so few bits that its product with an exponent is exact."""
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small number to an integer, which is then in the sum's lowest bits."""
_DEGREE = 7
_EXPONENT_BIAS, _FRACTION_BITS = 127, 23


def exp(x: IRValue) -> IRValue:
    """`2**n * exp(r)`, where `x = n * log(2) + r` and r is small enough for Taylor's series."""
    code = x.code
    # Computing a 0 by underflow would be slow on Intel's processors.
    is_zero = x < _UNDERFLOW
    x = is_zero.select(code.constant(0, "float", x.lanes), (x > _OVERFLOW).select(_OVERFLOW, x))
    shifted = code.multiply_add(x, 1 / math.log(2), _ROUNDER)
    series = _series(x, shifted - _ROUNDER, _DEGREE)
    # At both ends 2**n is no normal float32, so it is applied in two halves.
    biased = (shifted.to("bitcast", "i32") + 2 * _EXPONENT_BIAS) & 0x1FF
    half = biased >> 1
    for exponent in (half, biased - half):
        series = series * (exponent << _FRACTION_BITS).to("bitcast", "float")
    return is_zero.select(0, series)


def exp_of_nonpositive(x: IRValue) -> IRValue:
    """`exp` for a softmax, in half the instructions. Results below 2**-126 may be 0."""
    return scaled_exp((x < _FLUSHED).select(_FLUSHED, x), 0, _DEGREE - 1)


def scaled_exp(x: IRValue, doublings: int, degree: int = _DEGREE) -> IRValue:
    """`exp(x) * 2**doublings`, for an x at which that is a normal float32."""
    rounder = _ROUNDER + _EXPONENT_BIAS + doublings
    shifted = x.code.multiply_add(x, 1 / math.log(2), rounder)
    series = _series(x, shifted - rounder, degree)
    power = shifted.to("bitcast", "i32") << _FRACTION_BITS
    result: IRValue = series * power.to("bitcast", "float")
    return result


def _series(x: IRValue, n: IRValue, degree: int) -> IRValue:
    """`exp(x - n * log(2))`."""
    code = x.code
    r = code.multiply_add(n, _LN2_HIGH - math.log(2), code.multiply_add(n, -_LN2_HIGH, x))
    series = code.constant(1 / math.factorial(degree), "float", x.lanes)
    for power in reversed(range(degree)):
        series = code.multiply_add(series, r, 1 / math.factorial(power))
    return series
