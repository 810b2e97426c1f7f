"""Dropout. As for activations, `inplace` changes nothing."""

from typing import Any

import cudnnwrap as cw
from layers.nn.layer import Layer


class Dropout(Layer):
    """In training, zeroes each element with probability `p`, and divides the rest by `1 - p`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = cw.arguments.number(p, "p", 0, 1)

    def forward(self, x: Any) -> cw.Tensor:
        return cw.dropout(x, self.p, self.training)

    def settings(self) -> str:
        return str(self.p)
