"""Convolutional layers."""

from typing import Any

import cudnnwrap as cw
from layers.initial import uniform_weights
from layers.layer import Layer

Ints = cw.arguments.Ints


class Conv2d(Layer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        check = cw.arguments
        self.in_channels = check.integer(in_channels, "in_channels", least=1)
        self.out_channels = check.integer(out_channels, "out_channels", least=1)
        self.kernel_size = check.per_axis(
            check.integers(kernel_size, "kernel_size", 1), 2, "kernel_size"
        )
        cw.ConvolutionDescriptor(padding, stride, dilation, groups).spread(2)
        if in_channels % groups or out_channels % groups:
            raise cw.ArgumentError(
                f"Conv2d: {groups} groups do not divide {in_channels} and {out_channels} channels"
            )
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        window = (in_channels // groups, *self.kernel_size)
        self.weight = uniform_weights((out_channels, *window), cw.volume(window))
        self.bias = uniform_weights((out_channels,), cw.volume(window)) if bias else None

    def forward(self, x: Any) -> cw.Tensor:
        return cw.conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )

    def settings(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}"
        )
