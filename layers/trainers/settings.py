"""The settings of trainers, and their checks."""

from collections.abc import Callable
from typing import Any

import numpy as np

import cudnnwrap as cw

Projection = Callable[[cw.Tensor], cw.Tensor]
"""A function from a parameter's updated value to the value to keep."""
FLOAT32_MAX = float(np.finfo(np.float32).max)
FLAGS = "amsgrad", "nesterov", "centered", "maximize"


def checked_setting(name: str, value: Any) -> dict[str, float]:
    """Checks a setting, and returns its numbers by their names in a checkpoint."""
    if name == "betas":
        is_pair = isinstance(value, (tuple, list, np.ndarray)) and len(value) == 2
        if not is_pair or not all(0 <= cw.arguments.number(b, name) < 1 for b in value):
            raise cw.ArgumentError(f"betas must be two numbers from 0 to below 1; got {value}")
        return {"beta1": float(value[0]), "beta2": float(value[1])}
    if name in FLAGS:
        return {name: cw.arguments.flag(value, name)}
    most = 1 if name in ("rho", "alpha", "dampening", "momentum") else FLOAT32_MAX
    return {name: cw.arguments.number(value, name, 0, most)}


def positive(value: Any, name: str) -> float:
    """The argument `name`, which must be a number above 0."""
    if not cw.arguments.number(value, name) > 0:
        raise cw.ArgumentError(f"{name} must be above 0; got {value}")
    return float(value)


def state_variable(
    handler: cw.Handler, values: Any, dtype: cw.DataType = cw.DataType.FLOAT64
) -> cw.Variable:
    """A variable that is saved and not trained."""
    return cw.Variable(values, dtype, requires_grad=False, handler=handler)


def state_like(parameter: cw.Variable, value: float = 0.0) -> cw.Variable:
    """A `state_variable` of the parameter's shape, full of `value`, in float32 or wider."""
    dtype = parameter.dtype.widened
    return state_variable(parameter.handler, np.full(parameter.shape, value, dtype), dtype)


def widened(x: cw.Tensor) -> cw.Tensor:
    """The tensor in float32 if it has a half type, and otherwise as it is."""
    return x.astype(x.dtype.widened)
