"""Pooling layers."""

from typing import Any

import cudnnwrap as cw
from layers.layer import Layer

Ints = cw.arguments.Ints


class MaxPool2d(Layer):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, x: Any) -> cw.Tensor:
        return cw.max_pool2d(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )

    def settings(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"
