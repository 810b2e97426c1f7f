"""Means, variances and logsumexp. Half types are computed in float32, and rounded once."""

from typing import Any

import numpy as np

from cudnnwrap.graph.composed.axes import Axes
from cudnnwrap.graph.composed.basic import floating
from cudnnwrap.graph.composed.reduction import apply_keepdims, reduced_count, require_real
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.layout import part
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.ir.formulas.exponents import exponent_of
from cudnnwrap.ir.formulas.softmax import finite_or_0, shifted_exponentials


@composite
def mean(x: Node, *, axes: Axes, keepdims: bool) -> Node:
    x = floating(x)
    result = widened(x).reduce("sum", axes) / reduced_count(x, axes)
    return apply_keepdims(keepdims, result.astype(x.dtype), axes)


@composite
def var(x: Node, *, axes: Axes, ddof: float, keepdims: bool) -> Node:
    x = floating(x)
    m2, scale = _scaled_m2(widened(x), axes)
    result = m2 / scale / max(reduced_count(x, axes) - ddof, 0) / scale
    return apply_keepdims(keepdims, result.astype(x.dtype.real), axes)


@composite
def std(x: Node, *, axes: Axes, ddof: float, keepdims: bool) -> Node:
    x = floating(x)
    m2, scale = _scaled_m2(widened(x), axes)
    variance = m2 / max(reduced_count(x, axes) - ddof, 0)
    # The root's derivative is infinite at 0, so equal values bypass it and get a gradient of 0.
    is_zero = apply("equal", variance, 0)
    result = where(is_zero, 0, apply("sqrt", where(is_zero, 1, variance))) / scale
    return apply_keepdims(keepdims, result.astype(x.dtype.real), axes)


def _scaled_m2(x: Node, axes: Axes) -> tuple[Node, Any]:
    """The sum of the squared distances of `x * scale` from their mean, and `scale`.

    The scale is a power of two that brings the values near 1, so that no square leaves the range.
    """
    parts = [part(x, False), part(x, True)] if x.dtype.is_complex else [x]
    scale: Any = 1
    if reduced_count(x, axes):
        shifted = [_near_zero(each, axes) for each in parts]
        parts, magnitudes = [each for each, _ in shifted], [each for _, each in shifted]
        limit = -int(np.finfo(parts[0].dtype.dtype).minexp)
        exponent = exponent_of(apply("maximum", magnitudes[0], magnitudes[-1]))
        scale = apply("exp2", -apply("minimum", apply("maximum", exponent, -limit), limit))
    first, *others = ((each * scale).reduce("m2", axes) for each in parts)
    return sum(others, first), scale


def _near_zero(x: Node, axes: Axes) -> tuple[Node, Node]:
    """x, shifted so that its range includes 0, and its largest magnitude then."""
    low, high = x.detach().reduce("min", axes), x.detach().reduce("max", axes)
    shift = apply("maximum", low, apply("minimum", high, 0))
    return x - shift, apply("maximum", high - shift, shift - low)


@composite
def logsumexp(x: Node, *, axes: Axes, keepdims: bool) -> Node:
    x = floating(require_real(x))
    wide = widened(x)
    top = wide.detach().reduce("max", axes) if reduced_count(x, axes) else x.constant(0, wide.dtype)
    shift = finite_or_0(top)
    _, _, total = shifted_exponentials(wide, shift, axes)
    result = apply("log", total) + shift
    return apply_keepdims(keepdims, result.astype(x.dtype), axes)
