"""Pooling layers, over one to three spatial dimensions."""

from collections.abc import Callable
from typing import Any, ClassVar

import cudnnwrap as cw
from layers.nn.layer import Layer

Ints = cw.arguments.Ints


class _Windows(Layer):
    _function: ClassVar[Callable[..., cw.Tensor]]

    def __init__(
        self, kernel_size: Ints, stride: Ints | None, padding: Ints, ceil_mode: bool
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode

    def _pool(self, x: Any, **more: Any) -> cw.Tensor:
        return type(self)._function(
            x, self.kernel_size, self.stride, self.padding, ceil_mode=self.ceil_mode, **more
        )

    def settings(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _Max(_Windows):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = dilation

    def forward(self, x: Any) -> cw.Tensor:
        return self._pool(x, dilation=self.dilation)


class _Average(_Windows):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: Any) -> cw.Tensor:
        return self._pool(
            x, count_include_pad=self.count_include_pad, divisor_override=self.divisor_override
        )


class _Adaptive(Layer):
    _function: ClassVar[Callable[..., cw.Tensor]]

    def __init__(self, output_size: Any) -> None:
        self.output_size = output_size

    def forward(self, x: Any) -> cw.Tensor:
        return type(self)._function(x, self.output_size)

    def settings(self) -> str:
        return str(self.output_size)


class MaxPool1d(_Max):
    """On (N, C, L). The stride is by default the window's size. It gives no indices."""

    _function = cw.max_pool1d


class MaxPool2d(_Max):
    """On (N, C, H, W). The stride is by default the window's size. It gives no indices."""

    _function = cw.max_pool2d


class MaxPool3d(_Max):
    """On (N, C, D, H, W). The stride is by default the window's size. It gives no indices."""

    _function = cw.max_pool3d


class AvgPool1d(_Average):
    """On (N, C, L). By default the stride is the window's size, and padding counts."""

    _function = cw.avg_pool1d


class AvgPool2d(_Average):
    """On (N, C, H, W). By default the stride is the window's size, and padding counts."""

    _function = cw.avg_pool2d


class AvgPool3d(_Average):
    """On (N, C, D, H, W). By default the stride is the window's size, and padding counts."""

    _function = cw.avg_pool3d


class AdaptiveAvgPool1d(_Adaptive):
    """Averages (N, C, L) to the length `output_size`, whatever L is."""

    _function = cw.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_Adaptive):
    """Averages (N, C, H, W) to `output_size`, one number or two, whatever H and W are."""

    _function = cw.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_Adaptive):
    """Averages (N, C, D, H, W) to `output_size`, one number or three."""

    _function = cw.adaptive_avg_pool3d
