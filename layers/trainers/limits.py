"""Limits on the size of gradients and of weights."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import cudnnwrap as cw
from layers.trainers.settings import positive, widened

Gradients = Mapping[cw.Variable, cw.Tensor]


def clipped_by_value(gradients: Gradients, limit: float) -> Gradients:
    return {x: cw.clip(widened(g), -limit, limit) for x, g in gradients.items()}


def clipped_by_norm(gradients: Gradients, limit: float) -> Gradients:
    """All scaled alike, as by PyTorch's `clip_grad_norm_`."""
    unit = _unit(gradients.values(), None)
    scaled = {x: _in_units(g, unit) for x, g in gradients.items()}
    norm = cw.sqrt(cw.stack([cw.square(g).sum() for g in scaled.values()]).sum())
    # PyTorch's fixed margin of 1e-6 would swamp a small limit.
    factor = limit / (norm + 1e-6 * min(limit, 1) / unit)
    return {
        x: cw.where(factor >= unit, widened(g), (scaled[x] * factor).astype(g.dtype.widened))
        for x, g in gradients.items()
    }


def _unit(tensors: Iterable[cw.Tensor], axes: tuple[int, ...] | None) -> Any:
    """What to divide by, so that the squares neither overflow nor vanish in float64.

    The square of any float32 fits as it is, so only float64 takes a pass to find the largest.
    """
    tensors = [x for x in tensors if x.size]
    if all(x.dtype is not cw.DataType.FLOAT64 for x in tensors):
        return 1
    sizes = [abs(x).max(axes, keepdims=bool(axes)).astype(cw.DataType.FLOAT64) for x in tensors]
    return cw.maximum(cw.stack(sizes).max(0), sys.float_info.min)


def _in_units(x: cw.Tensor, unit: Any) -> Any:
    wide = x.astype(cw.DataType.FLOAT64)
    return wide / unit if isinstance(unit, cw.Tensor) else wide


class MaxNorm:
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
        unit = _unit([weight], others)
        scaled = _in_units(weight, unit)
        factor = self.limit / cw.sqrt(cw.square(scaled).sum(others, keepdims=True))
        return cw.where(factor >= unit, weight, (scaled * factor).astype(weight.dtype))
