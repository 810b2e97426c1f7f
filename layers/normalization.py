"""Normalising layers."""

from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.layer import Layer


class BatchNorm2d(Layer):
    """Normalises each channel. While frozen, it does so by its running statistics."""

    _never_half = "running_mean", "running_var"  # or small updates would round to nothing
    running_mean: cw.Variable | None
    running_var: cw.Variable | None
    num_batches_tracked: cw.Variable | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = cw.arguments.integer(num_features, "num_features", least=1)
        self.eps = cw.arguments.number(eps, "eps", least=0)
        self.momentum = cw.arguments.number(momentum, "momentum", 0, 1)
        zeros, ones = np.zeros(num_features, np.float32), np.ones(num_features, np.float32)
        self.weight = cw.Variable(ones) if affine else None
        self.bias = cw.Variable(zeros) if affine else None
        starts = {"running_mean": zeros, "running_var": ones, "num_batches_tracked": 0}
        for name, start in starts.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, x: Any) -> cw.Tensor:
        if len(shape := np.shape(x)) != 4 or shape[1] != self.num_features:
            raise cw.ShapeError(f"{self!r} takes shape (N, {self.num_features}, H, W); got {shape}")
        learning = self.training and not self.frozen
        y = cw.batch_norm(
            x,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            training=learning or self.running_mean is None,
            momentum=self.momentum,
            eps=self.eps,
        )
        if learning and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
        return y

    def settings(self) -> str:
        return str(self.num_features)
