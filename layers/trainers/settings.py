"""The settings of trainers, and their checks."""

from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np

import cudnnwrap as cw

Projection = Callable[[cw.Tensor], cw.Tensor]
LARGEST = float(np.finfo(np.float32).max)
FLAGS = "amsgrad", "nesterov", "maximize"


class Options(TypedDict, total=False):
    """What every trainer takes besides its rule's settings. Groups may differ in the first three.

    Attributes:
        l1_decay: adds the gradient of `l1_decay * sum(abs(weight))`.
        maximize: steps along the gradients, not against them.
        project: a function such as `MaxNorm(3)`, applied to each parameter after its update.
        clip_value: the limit on the size of each element of the gradients.
        clip_norm: the limit on the L2 norm of all gradients together.
        accumulate: updates at every n-th `step()`, with the mean of the gradients.
        loss_scaling: whether `backward` scales the loss. By default it does for float16.
    """

    l1_decay: float
    maximize: bool
    project: Projection | None
    clip_value: float | None
    clip_norm: float | None
    accumulate: int
    loss_scaling: bool | None


def checked(name: str, value: Any) -> dict[str, float]:
    """The numbers that a setting stands for, by their names in a checkpoint."""
    if name == "betas":
        is_pair = isinstance(value, (tuple, list, np.ndarray)) and len(value) == 2
        if not is_pair or not all(0 <= cw.arguments.number(b, name) < 1 for b in value):
            raise cw.ArgumentError(f"betas must be two numbers from 0 to below 1; got {value}")
        return {"beta1": float(value[0]), "beta2": float(value[1])}
    if name in FLAGS:
        return {name: flag(value, name)}
    most = 1 if name in ("rho", "dampening", "momentum") else LARGEST
    return {name: cw.arguments.number(value, name, 0, most)}


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise cw.ArgumentTypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def positive(value: Any, name: str) -> float:
    if not cw.arguments.number(value, name) > 0:
        raise cw.ArgumentError(f"{name} must be above 0; got {value}")
    return float(value)


def state(
    handler: cw.Handler, values: Any, dtype: cw.DataType = cw.DataType.FLOAT64
) -> cw.Variable:
    """A variable that is saved and not trained."""
    return cw.Variable(values, dtype, requires_grad=False, handler=handler)


def state_like(parameter: cw.Variable, value: float = 0.0) -> cw.Variable:
    """One for each element of the parameter, in float32 at least."""
    dtype = parameter.dtype.widened
    return state(parameter.handler, np.full(parameter.shape, value, dtype), dtype)


def widened(x: cw.Tensor) -> cw.Tensor:
    return x.astype(x.dtype.widened)
