"""Activation layers."""

from typing import Any

import cudnnwrap as cw
from layers.layer import Layer


class Activation(Layer):
    def __init__(self, mode: cw.ActivationMode) -> None:
        self.mode = cw.ActivationMode.require(mode, "mode")

    def forward(self, x: Any) -> cw.Tensor:
        return cw.activation(x, self.mode)

    def settings(self) -> str:
        return repr(self.mode) if type(self) is Activation else ""


class ReLU(Activation):
    def __init__(self, inplace: bool = False) -> None:
        """`inplace` changes nothing: a plan reuses memory by itself."""
        super().__init__(cw.ActivationMode.RELU)
