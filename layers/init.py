"""Initial weights, which one seed makes the same on every device. Kaiming is He, Xavier Glorot."""

import math

import cudnnwrap as cw
from layers.state import Array


def _drawn(handler: cw.Handler, shape: tuple[int, ...], normal: bool) -> Array:
    """Standard normal, or even from -1 to 1."""
    values = handler.curand.array(shape, normal)
    return values if normal else 2 * values - 1


def uniform_weights(shape: tuple[int, ...], fan_in: int) -> cw.Variable:
    """Even within 1 / sqrt(fan_in) of zero, as in PyTorch."""
    return cw.Variable(_drawn(cw.current_handler(), shape, normal=False) / math.sqrt(fan_in))


def normal_weights(shape: tuple[int, ...]) -> cw.Variable:
    """A new variable, with mean 0 and standard deviation 1."""
    return cw.Variable(_drawn(cw.current_handler(), shape, normal=True))


def kaiming_normal_(
    tensor: cw.Variable, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> cw.Variable:
    """He et al., 2015. `a` is the slope of a leaky ReLU."""
    return _fill(tensor, _he(tensor, a, mode, nonlinearity), normal=True)


def kaiming_uniform_(
    tensor: cw.Variable, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> cw.Variable:
    """As `kaiming_normal_`, but drawn evenly, with the same variance."""
    return _fill(tensor, _he(tensor, a, mode, nonlinearity), normal=False)


def xavier_normal_(tensor: cw.Variable, gain: float = 1.0) -> cw.Variable:
    """Glorot and Bengio, 2010."""
    return _fill(tensor, _glorot(tensor, gain), normal=True)


def xavier_uniform_(tensor: cw.Variable, gain: float = 1.0) -> cw.Variable:
    """Drawn evenly within `gain * sqrt(6 / (fan_in + fan_out))` of zero."""
    return _fill(tensor, _glorot(tensor, gain), normal=False)


def _fill(weight: cw.Variable, std: float, normal: bool) -> cw.Variable:
    scale = std if normal else std * math.sqrt(3)
    return weight.assign(_drawn(weight.handler, weight.shape, normal) * scale)


def _fans(weight: cw.Variable) -> dict[str, int]:
    if not isinstance(weight, cw.Variable) or weight.ndim < 2 or not weight.size:
        raise cw.ArgumentTypeError(
            "an initialiser takes a Variable of shape (out, in, ...), such as a layer's weight"
        )
    return {"fan_in": weight.size // weight.shape[0], "fan_out": weight.size // weight.shape[1]}


def _he(weight: cw.Variable, slope: float, mode: str, nonlinearity: str) -> float:
    leaky = math.sqrt(2 / (1 + cw.arguments.number(slope, "a") ** 2))
    gains = {"relu": math.sqrt(2), "leaky_relu": leaky, "tanh": 5 / 3, "sigmoid": 1, "linear": 1}
    fans = _fans(weight)
    for name, value, choices in ("mode", mode, fans), ("nonlinearity", nonlinearity, gains):
        if value not in choices:
            raise cw.ArgumentError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return gains[nonlinearity] / math.sqrt(fans[mode])


def _glorot(weight: cw.Variable, gain: float) -> float:
    return cw.arguments.number(gain, "gain", least=0) * math.sqrt(2 / sum(_fans(weight).values()))
