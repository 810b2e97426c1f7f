"""The update rules of trainers: from a weight, its state and its gradient to new values."""

from typing import Any

from cudnnwrap.core.expr.operand import apply, where


def adam_scales(step: Any, lr: Any, beta1: Any, beta2: Any) -> tuple[Any, Any]:
    """The bias corrections of step number `step`, as factors for Adam's two moments."""
    return lr / (1 - beta1**step), 1 / apply("sqrt", 1 - beta2**step)


def adam(
    weight: Any,
    mean: Any,
    square: Any,
    gradient: Any,
    mean_scale: Any,
    square_scale: Any,
    beta1: Any,
    beta2: Any,
    *,
    eps: float,
    weight_decay: float = 0.0,
) -> tuple[Any, Any, Any]:
    """The new weight and moments. All arithmetic is in the moments' type."""
    dtype = mean.dtype
    old, gradient = weight.astype(dtype), gradient.astype(dtype)
    gradient = decayed(gradient, old, 0, weight_decay)
    mean = mean + (gradient - mean) * (1 - beta1).astype(dtype)
    square = square + (gradient * gradient - square) * (1 - beta2).astype(dtype)
    spread = apply("sqrt", square) * square_scale.astype(dtype) + eps
    return (old - mean * mean_scale.astype(dtype) / spread).astype(weight.dtype), mean, square


def adagrad(weight: Any, square: Any, gradient: Any, lr: Any, *, eps: float) -> tuple[Any, Any]:
    square = square + gradient * gradient
    return weight - gradient * lr / (apply("sqrt", square) + eps), square


def adadelta(
    weight: Any, square: Any, delta_square: Any, gradient: Any, lr: Any, *, rho: float, eps: float
) -> tuple[Any, Any, Any]:
    square = square * rho + gradient * gradient * (1 - rho)
    delta = gradient * apply("sqrt", (delta_square + eps) / (square + eps))
    return weight - delta * lr, square, delta_square * rho + delta * delta * (1 - rho)


def penalties(weight: Any, l1: float, l2: float, axes: tuple[int, ...]) -> tuple[Any, Any]:
    return abs(weight).reduce("sum", axes) * l1, (weight * weight).reduce("sum", axes) * (l2 / 2)


def decayed(gradient: Any, weight: Any, l1: float, l2: float) -> Any:
    """The gradient with those of the `penalties`."""
    if l1:
        gradient = where(weight > 0, gradient + l1, where(weight < 0, gradient - l1, gradient))
    return gradient + weight * l2 if l2 else gradient
