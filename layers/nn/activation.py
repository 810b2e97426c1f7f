"""Activation layers. `inplace` changes nothing: a plan reuses memory by itself."""

from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.nn.layer import Layer


class Activation(Layer):
    """The function of a `cw.ActivationMode`, with its default coefficient."""

    def __init__(self, mode: cw.ActivationMode) -> None:
        self.mode = cw.ActivationMode.require(mode, "mode")

    def forward(self, x: Any) -> cw.Tensor:
        return cw.activation(x, self.mode)

    def settings(self) -> str:
        return repr(self.mode) if type(self) is Activation else ""


class _Named(Activation):
    def __init__(self, inplace: bool = False) -> None:
        pass


class ReLU(_Named):
    """`max(x, 0)`. As in the other activations, `inplace` is accepted and does nothing."""

    mode = cw.ActivationMode.RELU


class ReLU6(_Named):
    """`x` clipped to [0, 6]."""

    mode = cw.ActivationMode.CLIPPED_RELU


class Sigmoid(_Named):
    """`1 / (1 + exp(-x))`."""

    mode = cw.ActivationMode.SIGMOID


class Tanh(_Named):
    """The hyperbolic tangent of each element, from -1 to 1."""

    mode = cw.ActivationMode.TANH


class SiLU(_Named):
    """`x * sigmoid(x)`, also known as swish."""

    mode = cw.ActivationMode.SWISH


class ClippedReLU(Layer):
    """`x` clipped to [0, `ceiling`]."""

    def __init__(self, ceiling: float = 6.0) -> None:
        self.ceiling = cw.arguments.number(ceiling, "ceiling", least=0)

    def forward(self, x: Any) -> cw.Tensor:
        y = cw.relu(x)
        return cw.where(y >= self.ceiling, self.ceiling, y)

    def settings(self) -> str:
        return str(self.ceiling)


class LeakyReLU(Layer):
    """`x` above 0, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = cw.arguments.number(negative_slope, "negative_slope")

    def forward(self, x: Any) -> cw.Tensor:
        return cw.leaky_relu(x, self.negative_slope)

    def settings(self) -> str:
        return str(self.negative_slope)


class ELU(Layer):
    """`x` above 0, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = cw.arguments.number(alpha, "alpha")

    def forward(self, x: Any) -> cw.Tensor:
        return cw.elu(x, self.alpha)


class GELU(Layer):
    """`x` times the normal distribution function of it. `approximate` may be "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Any) -> cw.Tensor:
        return cw.gelu(x, self.approximate)


class Softplus(Layer):
    """`log(1 + exp(beta * x)) / beta`, and `x` where `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Any) -> cw.Tensor:
        return cw.softplus(x, self.beta, self.threshold)


class Threshold(Layer):
    """`value` wherever `x` is not above `threshold`."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold, self.value = threshold, value

    def forward(self, x: Any) -> cw.Tensor:
        return cw.threshold(x, self.threshold, self.value)


class PReLU(Layer):
    """A leaky ReLU that learns one slope, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.weight = _learned(num_parameters, init)

    def forward(self, x: Any) -> cw.Tensor:
        return cw.prelu(x, self.weight)


class LearnedThreshold(Layer):
    """`max(x, threshold)`, with one threshold, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.0) -> None:
        self.threshold = _learned(num_parameters, init)

    def forward(self, x: Any) -> cw.Tensor:
        shape, count = np.shape(x), self.threshold.size
        if count > 1 and shape[1:2] != (count,):
            raise cw.ShapeError(f"it takes shape (N, {count}, ...); got {shape}")
        floor = self.threshold.reshape((count, *[1] * (len(shape) - 2)) if count > 1 else ())
        return cw.where(floor >= x, floor, x)


def _learned(count: int, start: float) -> cw.Variable:
    count = cw.arguments.integer(count, "num_parameters", least=1)
    return cw.Variable(np.full(count, cw.arguments.number(start, "init"), np.float32))


class Softmax(Layer):
    """By default over the channels, which are axis 1."""

    def __init__(self, dim: int = 1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> cw.Tensor:
        return cw.softmax(x, self.dim)


class LogSoftmax(Softmax):
    """The logarithm of `Softmax`, by default over the channels, which are axis 1."""

    def forward(self, x: Any) -> cw.Tensor:
        return cw.log_softmax(x, self.dim)
