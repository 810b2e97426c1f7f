"""Limits on sizes: clipping of gradients, and the max-norm constraint on weights."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import cudnnwrap as cw
from layers.trainers.settings import positive, widened

Gradients = Mapping[cw.Variable, cw.Tensor]


def clipped_by_value(gradients: Gradients, limit: float) -> Gradients:
    """The gradients with each element limited to [-limit, limit]."""
    return {x: cw.clip(widened(g), -limit, limit) for x, g in gradients.items()}


def clipped_by_norm(gradients: Gradients, limit: float) -> Gradients:
    """The gradients scaled to a joint L2 norm of at most `limit`, as by `clip_grad_norm_`."""
    scale = _norm_scale(gradients.values(), None)
    scaled = {x: _scaled_float64(g, scale) for x, g in gradients.items()}
    norm = cw.sqrt(cw.stack([cw.square(g).sum() for g in scaled.values()]).sum())
    # The margin shrinks with a small limit, which PyTorch's fixed 1e-6 would swamp.
    factor = limit / (norm + 1e-6 * min(limit, 1) / scale)
    # The true factor is `factor / scale`. Where that is 1 or more, nothing is clipped.
    return {
        x: cw.where(factor >= scale, widened(g), (scaled[x] * factor).astype(g.dtype.widened))
        for x, g in gradients.items()
    }


def _norm_scale(tensors: Iterable[cw.Tensor], axes: tuple[int, ...] | None) -> Any:
    """What to divide by, so that the squares neither overflow nor vanish in float64.

    The square of any float32 fits as it is, so only float64 takes a pass to find the largest.
    """
    tensors = [x for x in tensors if x.size]
    if all(x.dtype is not cw.DataType.FLOAT64 for x in tensors):
        return 1
    sizes = [abs(x).max(axes, keepdims=bool(axes)).astype(cw.DataType.FLOAT64) for x in tensors]
    return cw.maximum(cw.stack(sizes).max(0), sys.float_info.min)


def _scaled_float64(x: cw.Tensor, scale: Any) -> Any:
    """`x / scale` in float64. A `scale` that is no tensor is 1."""
    wide = x.astype(cw.DataType.FLOAT64)
    return wide / scale if isinstance(scale, cw.Tensor) else wide


class MaxNorm:
    """The max-norm constraint, for a trainer's `project`: limits each unit's weights in L2 norm.

        w = w * min(1, limit / norm(w))

    Here `w` is each slice of a parameter along `axis`. Biases and other parameters with fewer than
    two dimensions are left alone.

    Args:
        limit: the largest norm, above 0.
        axis: the axis that numbers the units: 0 for `Linear` and convolutions, and 1 for transposed
            convolutions.

    Example:
        >>> layers.MaxNorm(5)(cw.tensor([[6.0, 8.0], [1.0, 2.0]])).tolist()
        [[3.0, 4.0], [1.0, 2.0]]
    """

    def __init__(self, limit: float, axis: int = 0) -> None:
        self.limit, self.axis = positive(limit, "limit"), cw.arguments.integer(axis, "axis")

    def __call__(self, weight: cw.Tensor) -> cw.Tensor:
        """Returns the constrained value, in the same shape and type.

        Args:
            weight: a parameter's value.
        """
        if weight.ndim < 2:
            return weight
        axis = cw.arguments.integer(self.axis, "MaxNorm's axis", -weight.ndim, weight.ndim)
        others = tuple(other for other in range(weight.ndim) if other != axis % weight.ndim)
        scale = _norm_scale([weight], others)
        scaled = _scaled_float64(weight, scale)
        factor = self.limit / cw.sqrt(cw.square(scaled).sum(others, keepdims=True))
        return cw.where(factor >= scale, weight, (scaled * factor).astype(weight.dtype))
