"""Convolutions and their transposes, over one to three spatial dimensions."""

from collections.abc import Callable
from typing import Any, ClassVar

import cudnnwrap as cw
from layers.init import uniform_weights
from layers.nn.layer import Layer

Ints = cw.arguments.Ints


class _Convolution(Layer):
    _dimensions: ClassVar[int]
    _function: ClassVar[Callable[..., cw.Tensor]]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        check, count = cw.arguments, self._dimensions
        self.in_channels = check.integer(in_channels, "in_channels", least=1)
        self.out_channels = check.integer(out_channels, "out_channels", least=1)
        self.kernel_size = check.per_axis(
            check.integers(kernel_size, "kernel_size", 1), count, "kernel_size"
        )
        sizes: Any = 0 if padding in ("same", "valid") and not self._transposed else padding
        cw.ConvolutionDescriptor(sizes, stride, dilation, groups).per_axis(count)
        if in_channels % groups or out_channels % groups:
            raise cw.ArgumentError(
                f"{type(self).__name__}: {groups} groups do not divide {in_channels} and "
                f"{out_channels} channels"
            )
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        filters, depth = (out_channels, in_channels)[:: -1 if self._transposed else 1]
        window = (depth // groups, *self.kernel_size)
        self.weight = uniform_weights((filters, *window), cw.volume(window))
        self.bias = uniform_weights((out_channels,), cw.volume(window)) if bias else None

    def forward(self, x: Any, **more: Any) -> cw.Tensor:
        spacing = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return type(self)._function(
            x, self.weight, self.bias, groups=self.groups, **spacing, **more
        )

    def settings(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}"
        )


class _Transposed(_Convolution):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self.output_padding = output_padding

    def forward(self, x: Any, **more: Any) -> cw.Tensor:
        return super().forward(x, output_padding=self.output_padding, **more)


class Conv1d(_Convolution):
    """On (N, C, L). The weight is (out, in / groups, kL). `padding` may be "same" or "valid"."""

    _dimensions, _function = 1, cw.conv1d


class Conv2d(_Convolution):
    """On (N, C, H, W). The weight is (out, in / groups, kH, kW). `padding` may be "same"."""

    _dimensions, _function = 2, cw.conv2d


class Conv3d(_Convolution):
    """On (N, C, D, H, W). The weight is (out, in / groups, kD, kH, kW)."""

    _dimensions, _function = 3, cw.conv3d


class ConvTranspose1d(_Transposed):
    """The adjoint of `Conv1d`. The weight is (in, out / groups, kL)."""

    _dimensions, _function = 1, cw.conv_transpose1d


class ConvTranspose2d(_Transposed):
    """The adjoint of `Conv2d`. The weight is (in, out / groups, kH, kW)."""

    _dimensions, _function = 2, cw.conv_transpose2d


class ConvTranspose3d(_Transposed):
    """The adjoint of `Conv3d`. The weight is (in, out / groups, kD, kH, kW)."""

    _dimensions, _function = 3, cw.conv_transpose3d
