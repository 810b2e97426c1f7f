"""Limits on the size of gradients and of weights."""

from collections.abc import Mapping

import cudnnwrap as cw
from layers.trainers.settings import positive, widened

Gradients = Mapping[cw.Variable, cw.Tensor]


def clipped_by_value(gradients: Gradients, limit: float) -> Gradients:
    return {x: cw.clip(widened(g), -limit, limit) for x, g in gradients.items()}


def clipped_by_norm(gradients: Gradients, limit: float) -> Gradients:
    """All scaled alike, as by PyTorch's `clip_grad_norm_`."""
    squares = [cw.square(widened(g)).sum().astype(cw.DataType.FLOAT64) for g in gradients.values()]
    factor = cw.minimum(limit / (cw.sqrt(cw.stack(squares).sum()) + 1e-6), 1)
    return {x: widened(g) * factor.astype(g.dtype.widened) for x, g in gradients.items()}


class MaxNorm(cw.Watched):
    """A projection that scales each unit's weights down to an L2 norm of `limit` at most.

    Units lie along `axis`, which is 1 in transposed convolutions. Biases and other parameters
    with fewer than two dimensions are left alone.
    """

    def __init__(self, limit: float, axis: int = 0) -> None:
        self.limit, self.axis = positive(limit, "limit"), cw.arguments.integer(axis, "axis")

    def __call__(self, weight: cw.Tensor) -> cw.Tensor:
        if weight.ndim < 2:
            return weight
        axis = cw.arguments.integer(self.axis, "MaxNorm's axis", -weight.ndim, weight.ndim)
        others = tuple(other for other in range(weight.ndim) if other != axis % weight.ndim)
        norm = cw.sqrt(cw.square(widened(weight)).sum(others, keepdims=True))
        scaled: cw.Tensor = weight * cw.minimum(self.limit / norm, 1)
        return scaled.astype(weight.dtype)
