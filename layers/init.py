"""Initialisers of weights. One seed gives the same weights on every device.

For a weight of shape (out, in, ...), `fan_in` is `weight.size / out`, and `fan_out` is
`weight.size / in`.
"""

import math
from collections.abc import Mapping

import cudnnwrap as cw
from layers.state import Array


def _draw(handler: cw.Handler, shape: tuple[int, ...], normal: bool) -> Array:
    """Standard normal values, or uniform ones from -1 to 1."""
    values = handler.curand.array(shape, normal)
    return values if normal else 2 * values - 1


def uniform_weights(shape: tuple[int, ...], fan_in: int) -> cw.Variable:
    """A new float32 variable, uniform within `1 / sqrt(fan_in)` of zero, as `Linear` starts.

    Args:
        shape: its shape.
        fan_in: the number of inputs of each unit.
    """
    return cw.Variable(_draw(cw.current_handler(), shape, normal=False) / math.sqrt(fan_in))


def normal_weights(shape: tuple[int, ...]) -> cw.Variable:
    """A new float32 variable, normal with mean 0 and standard deviation 1, as `Embedding` starts.

    Args:
        shape: its shape.
    """
    return cw.Variable(_draw(cw.current_handler(), shape, normal=True))


def kaiming_normal_(
    tensor: cw.Variable, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> cw.Variable:
    """Fills a weight with normal values of deviation `gain / sqrt(fan)` (He and others, 2015).

    Args:
        tensor: the weight, of shape (out, in, ...). It is overwritten, and returned.
        a: the negative slope of the leaky ReLU that follows; other nonlinearities ignore it.
        mode: which `fan`. "fan_in", `tensor.size / out`, keeps the variance of the forward pass;
            "fan_out", `tensor.size / in`, keeps that of the backward pass.
        nonlinearity: sets `gain`: `sqrt(2)` for "relu", `sqrt(2 / (1 + a ** 2))` for "leaky_relu",
            5 / 3 for "tanh", and 1 for "sigmoid" and "linear".

    Example:
        >>> weight = layers.init.kaiming_normal_(layers.Linear(200, 100).weight)
        >>> round(float(weight.numpy().std()), 2)
        0.1
    """
    return _fill(tensor, _kaiming_std(tensor, a, mode, nonlinearity), normal=True)


def kaiming_uniform_(
    tensor: cw.Variable, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> cw.Variable:
    """Fills a weight uniformly within `gain * sqrt(3 / fan)` of zero (He and others, 2015).

    Args:
        tensor: the weight, of shape (out, in, ...). It is overwritten, and returned.
        a: the negative slope of the leaky ReLU that follows; other nonlinearities ignore it.
        mode: which `fan`. "fan_in", `tensor.size / out`, keeps the variance of the forward pass;
            "fan_out", `tensor.size / in`, keeps that of the backward pass.
        nonlinearity: sets `gain`: `sqrt(2)` for "relu", `sqrt(2 / (1 + a ** 2))` for "leaky_relu",
            5 / 3 for "tanh", and 1 for "sigmoid" and "linear".
    """
    return _fill(tensor, _kaiming_std(tensor, a, mode, nonlinearity), normal=False)


def xavier_normal_(tensor: cw.Variable, gain: float = 1.0) -> cw.Variable:
    """Fills a weight with normal values of deviation `gain * sqrt(2 / (fan_in + fan_out))`.

    This is the initialiser of Glorot and Bengio, 2010. `fan_in` is `tensor.size / out`, and
    `fan_out` is `tensor.size / in`.

    Args:
        tensor: the weight, of shape (out, in, ...). It is overwritten, and returned.
        gain: a factor on all values.
    """
    return _fill(tensor, _xavier_std(tensor, gain), normal=True)


def xavier_uniform_(tensor: cw.Variable, gain: float = 1.0) -> cw.Variable:
    """Fills a weight uniformly within `gain * sqrt(6 / (fan_in + fan_out))` of zero.

    This is the initialiser of Glorot and Bengio, 2010. `fan_in` is `tensor.size / out`, and
    `fan_out` is `tensor.size / in`.

    Args:
        tensor: the weight, of shape (out, in, ...). It is overwritten, and returned.
        gain: a factor on all values.
    """
    return _fill(tensor, _xavier_std(tensor, gain), normal=False)


def _fill(weight: cw.Variable, std: float, normal: bool) -> cw.Variable:
    """Overwrites the weight with random values of mean 0 and standard deviation `std`."""
    scale = std if normal else std * math.sqrt(3)  # uniform from -1 to 1 has variance 1 / 3
    return weight.assign(_draw(weight.handler, weight.shape, normal) * scale)


def _fans(weight: cw.Variable) -> dict[str, int]:
    if not isinstance(weight, cw.Variable) or weight.ndim < 2 or not weight.size:
        raise cw.ArgumentTypeError(
            "an initialiser takes a Variable of shape (out, in, ...), such as a layer's weight"
        )
    return {"fan_in": weight.size // weight.shape[0], "fan_out": weight.size // weight.shape[1]}


def _kaiming_std(weight: cw.Variable, slope: float, mode: str, nonlinearity: str) -> float:
    leaky = math.sqrt(2 / (1 + cw.arguments.number(slope, "a") ** 2))
    gains = {"relu": math.sqrt(2), "leaky_relu": leaky, "tanh": 5 / 3, "sigmoid": 1, "linear": 1}
    fans = _fans(weight)
    fan = _choose(fans, mode, "mode")
    return _choose(gains, nonlinearity, "nonlinearity") / math.sqrt(fan)


def _choose(choices: Mapping[str, float], key: str, name: str) -> float:
    if key not in choices:
        raise cw.ArgumentError(f"{name} must be one of {', '.join(choices)}; got {key!r}")
    return choices[key]


def _xavier_std(weight: cw.Variable, gain: float) -> float:
    return cw.arguments.number(gain, "gain", least=0) * math.sqrt(2 / sum(_fans(weight).values()))
