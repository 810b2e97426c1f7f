"""The product of elements, in which only the result itself can overflow or underflow."""

import math
from typing import Any

from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.composed.axes import Axes, with_extent
from cudnnwrap.graph.composed.reduction import apply_keepdims, to_accumulator_type
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.derivatives import pull_back, with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.graph.ops.slicing import concatenate, slice_axis
from cudnnwrap.ir.expr.operand import times_mask, widened
from cudnnwrap.ir.formulas.exponents import exponent_of, scaled, split

_FACTORS_IN_FLOAT64 = 6
"""No product of this many float32 values leaves the range of float64."""
_MOST_FACTORS = 32
"""How many mantissas, each from 0.5 to 2, are multiplied before the exponent is split off again.

Their product then stays far within float32's range.
"""


@composite
def prod(x: Node, *, axes: Axes, keepdims: bool) -> Node:
    if x.dtype.is_inexact:
        result = _inexact_product(widened(x), axes).astype(x.dtype)
    else:
        result, _ = _by_halves(to_accumulator_type(x), axes)
    return apply_keepdims(keepdims, result, axes)


def _inexact_product(x: Node, axes: Axes) -> Node:
    """Multiplies the mantissas and adds the exponents, and joins the two only at the end."""
    count = math.prod(x.shape[axis] for axis in axes)
    if count <= 2 and x.dtype.is_float:  # the terms of a complex product can overflow first
        return _by_halves(x, axes)[0]
    if count <= _FACTORS_IN_FLOAT64 and x.dtype is DataType.FLOAT32:
        return _by_halves(x.astype(DataType.FLOAT64), axes)[0]
    mantissas, exponents = split(x)
    mantissa, carried = _by_halves(mantissas, axes)
    exponent = exponents.reduce("sum", axes) + carried

    def gradient(g: Node) -> list[Node]:
        g_exponent = exponent_of(g)
        (others,) = pull_back(
            lambda each: _by_halves(each, axes)[:1], [mantissas], [scaled(g, -g_exponent)], [True]
        )
        return [scaled(others, exponent - exponents + g_exponent)]

    return with_derivative(scaled(mantissa, exponent), [x], gradient)


def _by_halves(x: Node, axes: Axes) -> tuple[Node, Any]:
    """The product of integers, or of floats near 1 with the power of two that was taken out.

    Multiplying halves keeps every derivative exact where some factors are zero.
    """
    carried: Any = 0
    factors = 1
    for axis in axes:
        while x.shape[axis] > 1:
            x, factors = _halves_multiplied(x, axis), factors * 2
            if x.dtype.is_inexact and factors == _MOST_FACTORS:
                x, exponents = split(x)
                carried, factors = exponents.reduce("sum", axes) + carried, 1
        if not x.shape[axis]:
            x = broadcast_to(x.constant(1, x.dtype), with_extent(x.shape, axis, 1))
    return x, carried


def _halves_multiplied(x: Node, axis: int) -> Any:
    """Multiplies the first half along `axis` by the second, which a 1 pads if it is shorter."""
    half, odd = divmod(x.shape[axis], 2)
    ones = broadcast_to(x.constant(1, x.dtype), with_extent(x.shape, axis, odd))
    first = slice_axis(x, axis, slice(half + odd))
    second = concatenate(slice_axis(x, axis, slice(half + odd, None)), ones, axis=axis)
    if not x.dtype.is_float:
        return first * second

    def gradient(g: Node) -> list[Node]:
        # The chain rule would pad each half's gradient with zeros and add them, which is slower.
        of_second = slice_axis(times_mask(first, g), axis, slice(half))
        return [concatenate(times_mask(second, g), of_second, axis=axis)]

    return with_derivative(first * second, [x], gradient)
