"""Normalising layers."""

from typing import Any, ClassVar

import numpy as np

import cudnnwrap as cw
from layers.nn.layer import Layer


class _BatchNorm(Layer):
    """Normalises each channel. While frozen, it does so by its running statistics."""

    _axes: ClassVar[tuple[str, ...]]
    """The letters of each set of spatial axes that it takes."""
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
        self.weight, self.bias = _affine(num_features, affine)
        starts = {"running_mean": zeros, "running_var": ones, "num_batches_tracked": 0}
        for name, start in starts.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, x: Any) -> cw.Tensor:
        shape, count = np.shape(x), self.num_features
        if len(shape) - 2 not in map(len, self._axes) or shape[1] != count:
            forms = " or ".join(f"({', '.join(['N', str(count), *axes])})" for axes in self._axes)
            raise cw.ShapeError(f"it takes shape {forms}; got {shape}")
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


class BatchNorm1d(_BatchNorm):
    """On (N, C) or (N, C, L). In `eval` or frozen, it uses its running statistics."""

    _axes = "", "L"


class BatchNorm2d(_BatchNorm):
    """On (N, C, H, W). In `eval` or frozen, it uses its running statistics."""

    _axes = ("HW",)


class BatchNorm3d(_BatchNorm):
    """On (N, C, D, H, W). In `eval` or frozen, it uses its running statistics."""

    _axes = ("DHW",)


class LayerNorm(Layer):
    """Normalises each sample over its last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: cw.arguments.Ints,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = cw.arguments.integers(normalized_shape, "normalized_shape", 1)
        self.eps = cw.arguments.number(eps, "eps", least=0)
        self.weight, offset = _affine(self.normalized_shape, elementwise_affine)
        self.bias = offset if bias else None

    def forward(self, x: Any) -> cw.Tensor:
        return cw.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)

    def settings(self) -> str:
        return str(self.normalized_shape)


class GroupNorm(Layer):
    """Normalises each group of channels of each sample, in training and `eval` alike."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        self.num_groups = cw.arguments.integer(num_groups, "num_groups", least=1)
        self.num_channels = cw.arguments.integer(num_channels, "num_channels", least=1)
        if num_channels % num_groups:
            raise cw.ArgumentError(f"{num_groups} groups do not divide {num_channels} channels")
        self.eps = cw.arguments.number(eps, "eps", least=0)
        self.weight, self.bias = _affine(num_channels, affine)

    def forward(self, x: Any) -> cw.Tensor:
        return cw.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def settings(self) -> str:
        return f"{self.num_groups}, {self.num_channels}"


def _affine(shape: Any, wanted: bool) -> tuple[cw.Variable | None, cw.Variable | None]:
    ones = np.ones(shape, np.float32)
    return (cw.Variable(ones), cw.Variable(0 * ones)) if wanted else (None, None)
