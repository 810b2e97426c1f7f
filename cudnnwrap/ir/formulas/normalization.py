"""Normalisation by a mean and a variance, each over `count` values along `axes`."""

import math
from typing import Any

from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.promotion import Symbol

Axes = tuple[int, ...]


def moments(x: Symbol, origin: Any, axes: Axes, count: int) -> tuple[Any, Any, Any]:
    """The mean, the remainder that its rounding drops, and the biased variance, in one pass.

    Dividing by a small deviation would amplify the rounding of a large mean. So the values are
    measured from `origin`, which is one of them.
    """
    distance = (x - origin).reduce("sum", axes) / count
    plain_mean = x.reduce("sum", axes) / count
    use_origin = abs(distance) < abs(plain_mean)  # false if the origin is an outlier
    mean = where(use_origin, origin + distance, plain_mean)
    remainder = where(use_origin, distance - (mean - origin), 0).detach()
    variance = (x - origin).reduce("m2", axes) / count
    # An infinite variance would silently normalise all values to 0, so it becomes NaN.
    return mean, remainder, where(variance < math.inf, variance, math.nan)


def inverse_deviation(variance: Symbol, eps: float) -> Any:
    return 1 / apply("sqrt", variance + eps)


def normalize(x: Symbol, mean: Any, inverse: Any, weight: Any, bias: Any) -> Any:
    return (x - mean) * (inverse * weight) + bias


def affine_gradients(g: Symbol, x: Symbol, mean: Any, inverse: Any, axes: Axes) -> tuple[Any, Any]:
    """The cotangents of the weight and the bias."""
    return (g * (x - mean)).reduce("sum", axes) * inverse, g.reduce("sum", axes)


def input_gradient(
    g: Symbol,
    x: Symbol,
    mean: Any,
    inverse: Any,
    weight: Any,
    weight_gradient: Any,
    bias_gradient: Any,
    count: int,
) -> Any:
    """The cotangent of x, if the moments came from x. The chain rule would need one more pass."""
    through_moments = (x - mean) * (weight_gradient * inverse / count) + bias_gradient / count
    return (g - through_moments) * (inverse * weight)


def running_moments(
    running_mean: Any, running_var: Any, mean: Any, variance: Any, count: int, momentum: float
) -> tuple[Any, Any]:
    """Moving averages of the mean and of the unbiased variance."""
    return (
        running_mean * (1 - momentum) + mean * momentum,
        running_var * (1 - momentum) + variance * (momentum * count / (count - 1)),
    )
