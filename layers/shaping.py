"""Layers that change only the shape."""

from typing import Any

import cudnnwrap as cw
from layers.layer import Layer


class Flatten(Layer):
    """Makes one axis of those from `start_dim` to `end_dim`, in N, C, H, W order."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> cw.Tensor:
        tensor = x if isinstance(x, cw.Tensor) else cw.tensor(x)
        shape = tensor.shape
        start, end = (dim + len(shape) * (dim < 0) for dim in (self.start_dim, self.end_dim))
        if not 0 <= start <= end < len(shape):
            raise cw.ShapeError(
                f"Flatten: shape {shape} has no axes {self.start_dim} to {self.end_dim}"
            )
        return tensor.reshape(*shape[:start], cw.volume(shape[start : end + 1]), *shape[end + 1 :])
