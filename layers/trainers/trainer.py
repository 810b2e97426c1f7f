"""What all trainers share."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.state import Stateful


class Trainer(Stateful):
    """Moves parameters against their gradients. Those without a gradient are skipped."""

    def __init__(self, params: Iterable[cw.Variable], lr: float) -> None:
        given = [params] if isinstance(params, (cw.Tensor, Stateful)) else list(params)
        if not given or not all(isinstance(x, cw.Variable) and x.dtype.is_float for x in given):
            raise cw.ArgumentTypeError(
                "a trainer takes one or more float Variables, such as net.parameters()"
            )
        self.parameters: tuple[cw.Variable, ...] = tuple(dict.fromkeys(given))  # type: ignore[arg-type]
        for parameter in self.parameters:
            parameter.gradient.has_trainer = True
        self.learning_rate = self._state(cw.arguments.number(lr, "lr", 0, _LARGEST))
        """A variable, so that a jitted step follows it, and a schedule can run inside one."""

    def _state(self, values: Any, dtype: cw.DataType = cw.DataType.FLOAT64) -> cw.Variable:
        return cw.Variable(values, dtype, requires_grad=False, handler=self.parameters[0].handler)

    def _moments(self) -> tuple[cw.Variable, ...]:
        """Zeros like each parameter, in float32 at least."""
        return tuple(
            self._state(np.zeros(x.shape, x.dtype.widened), x.dtype.widened)
            for x in self.parameters
        )

    @property
    def lr(self) -> float:
        return float(self.learning_rate)

    @lr.setter
    def lr(self, value: float | cw.Tensor) -> None:
        given = isinstance(value, cw.Tensor)
        self.learning_rate.assign(value if given else cw.arguments.number(value, "lr", 0, _LARGEST))

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Apply the gradients, and set them to None."""
        for position, parameter in enumerate(self.parameters):
            if parameter.retired and parameter.grad is None:
                raise cw.StateError(
                    f"parameter {position} of this trainer, of shape {parameter.shape}, has been "
                    "replaced in its network (by assignment or astype); make a new trainer"
                )
        gradients = [parameter.take_grad() for parameter in self.parameters]
        moving = {
            position: gradient
            for position, gradient in enumerate(gradients)
            if gradient is not None and self.parameters[position].requires_grad
        }
        if moving:
            self._apply(moving)

    def _apply(self, gradients: Mapping[int, cw.Tensor]) -> None:
        """Update the parameters at these positions."""
        raise NotImplementedError


_LARGEST = float(np.finfo(np.float32).max)
