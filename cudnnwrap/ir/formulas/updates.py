"""The update rules of trainers: from a weight, its state and its gradient to new values.

A weight, its state and its gradient have one type, float32 or wider. Rates may be wider still.
A small factor goes in before the second factor of a square, which alone might overflow.
"""

from typing import Any

from cudnnwrap.ir.expr.operand import apply, summed, where


def sgd(weight: Any, gradient: Any, lr: Any) -> tuple[Any]:
    return (weight - gradient * lr.astype(weight.dtype),)


def momentum_sgd(
    weight: Any,
    velocity: Any,
    gradient: Any,
    lr: Any,
    momentum: Any,
    step: Any,
    *,
    dampening: float,
    nesterov: bool,
) -> tuple[Any, Any]:
    """`step` counts from 1. The first gradient is not dampened, nor is any without momentum."""
    momentum, push = momentum.astype(weight.dtype), gradient
    if dampening:
        push = where((step > 1) & (momentum > 0), gradient * (1 - dampening), gradient)
    velocity = velocity * momentum + push
    return *sgd(weight, gradient + velocity * momentum if nesterov else velocity, lr), velocity


def adam_scales(step: Any, lr: Any, beta1: Any, beta2: Any) -> tuple[Any, Any]:
    """The bias corrections of step number `step`, as factors for Adam's two moments."""
    return lr / (1 - beta1**step), 1 / apply("sqrt", 1 - beta2**step)


def adam(
    weight: Any, mean: Any, square: Any, gradient: Any, *rates: Any, eps: float
) -> tuple[Any, Any, Any]:
    """`rates` are the two `adam_scales`, then the two betas."""
    mean, square = _adam_moments(mean, square, gradient, *rates[2:])
    return weight - _adam_move(mean, square, *rates[:2], eps=eps), mean, square


def amsgrad(
    weight: Any, mean: Any, square: Any, largest: Any, gradient: Any, *rates: Any, eps: float
) -> tuple[Any, Any, Any, Any]:
    """As `adam`, but divides by the largest second moment so far."""
    mean, square = _adam_moments(mean, square, gradient, *rates[2:])
    largest = apply("maximum", largest, square)
    return weight - _adam_move(mean, largest, *rates[:2], eps=eps), mean, square, largest


def _adam_moments(mean: Any, square: Any, gradient: Any, beta1: Any, beta2: Any) -> tuple[Any, Any]:
    share = (1 - beta2).astype(mean.dtype)
    return (
        mean + (gradient - mean) * (1 - beta1).astype(mean.dtype),
        square + (gradient * share * gradient - square * share),
    )


def _adam_move(mean: Any, square: Any, mean_scale: Any, square_scale: Any, *, eps: float) -> Any:
    spread = apply("sqrt", square) * square_scale.astype(mean.dtype) + eps
    return mean * mean_scale.astype(mean.dtype) / spread


def adagrad_rate(step: Any, lr: Any, lr_decay: float) -> Any:
    return lr / (1 + (step - 1) * lr_decay)


def adagrad(weight: Any, square: Any, gradient: Any, lr: Any, *, eps: float) -> tuple[Any, Any]:
    square = square + gradient * gradient
    return *sgd(weight, gradient / (apply("sqrt", square) + eps), lr), square


def adadelta(
    weight: Any, square: Any, delta_square: Any, gradient: Any, lr: Any, *, rho: float, eps: float
) -> tuple[Any, Any, Any]:
    square = square * rho + gradient * (1 - rho) * gradient
    delta = gradient * apply("sqrt", (delta_square + eps) / (square + eps))
    return *sgd(weight, delta, lr), square, delta_square * rho + delta * delta * (1 - rho)


def shrunk(weight: Any, lr: Any, weight_decay: float) -> Any:
    """The weight after AdamW's decay, which passes the moments by."""
    return weight * (1 - lr * weight_decay).astype(weight.dtype) if weight_decay else weight


def penalties(weight: Any, l1: float, l2: float, axes: tuple[int, ...]) -> tuple[Any, Any]:
    return summed(abs(weight) * l1, axes), summed(weight * (l2 / 2) * weight, axes)


def decayed(gradient: Any, weight: Any, l1: float, l2: float) -> Any:
    """The gradient with those of the `penalties`."""
    if l1:
        gradient = where(weight > 0, gradient + l1, where(weight < 0, gradient - l1, gradient))
    return gradient + weight * l2 if l2 else gradient
