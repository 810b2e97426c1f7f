"""Dense layers."""

from typing import Any

import cudnnwrap as cw
from layers.initial import uniform_weights
from layers.layer import Layer


class Linear(Layer):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = cw.arguments.integer(in_features, "in_features", least=1)
        self.out_features = cw.arguments.integer(out_features, "out_features", least=1)
        self.weight = uniform_weights((out_features, in_features), in_features)
        self.bias = uniform_weights((out_features,), in_features) if bias else None

    def forward(self, x: Any) -> cw.Tensor:
        return cw.linear(x, self.weight, self.bias)

    def settings(self) -> str:
        return f"{self.in_features}, {self.out_features}"
