"""Normalisation by a mean and a variance, each over `count` values along `axes`."""

from typing import Any

from cudnnwrap.core.expr.operand import Operand, apply

Axes = tuple[int, ...]


def moments(x: Operand, axes: Axes, count: int) -> tuple[Any, Any]:
    """The mean and the biased variance. Centring first keeps a large mean from cancelling."""
    mean = x.reduce("sum", axes) / count
    return mean, ((x - mean) ** 2).reduce("sum", axes) / count


def inverse_deviation(variance: Operand, eps: float) -> Any:
    return 1 / apply("sqrt", variance + eps)


def normalize(x: Operand, mean: Any, inverse: Any, weight: Any, bias: Any) -> Any:
    return (x - mean) * (inverse * weight) + bias


def normalize_gradients(
    g: Operand, x: Operand, mean: Any, inverse: Any, weight: Any, axes: Axes, count: int
) -> tuple[Any, Any, Any]:
    """The cotangents of x, weight and bias, where the moments are x's own.

    The chain rule gives the same in three passes over x; this takes two.
    """
    centred = x - mean
    bias_gradient = g.reduce("sum", axes)
    weight_gradient = (g * centred).reduce("sum", axes) * inverse
    explained = centred * (weight_gradient * inverse / count) + bias_gradient / count
    return (g - explained) * (inverse * weight), weight_gradient, bias_gradient


def running_moments(
    running_mean: Any, running_var: Any, mean: Any, variance: Any, count: int, momentum: float
) -> tuple[Any, Any]:
    """Moving averages of the mean and of the unbiased variance."""
    return (
        running_mean * (1 - momentum) + mean * momentum,
        running_var * (1 - momentum) + variance * (momentum * count / (count - 1)),
    )
