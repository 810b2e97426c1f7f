"""The update rules of trainers: from a weight, its state and its gradient to new values."""

from typing import Any

from cudnnwrap.core.expr.operand import apply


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
    weight_decay: float,
) -> tuple[Any, Any, Any]:
    """The new weight and moments. All arithmetic is in the moments' type."""
    dtype = mean.dtype
    old, gradient = weight.astype(dtype), gradient.astype(dtype)
    if weight_decay:
        gradient = gradient + old * weight_decay
    mean = mean + (gradient - mean) * (1 - beta1).astype(dtype)
    square = square + (gradient * gradient - square) * (1 - beta2).astype(dtype)
    spread = apply("sqrt", square) * square_scale.astype(dtype) + eps
    return (old - mean * mean_scale.astype(dtype) / spread).astype(weight.dtype), mean, square
