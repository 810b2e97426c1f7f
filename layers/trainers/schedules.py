"""Schedules. They compute on the device, so `step` may stand inside a jitted function."""

import math
from collections.abc import Mapping
from typing import Any

import cudnnwrap as cw
from layers.state import Stateful
from layers.trainers.trainer import Trainer


class Schedule(Stateful):
    """Sets a trainer's learning rate. Call `step` after each of the trainer's."""

    def __init__(self, trainer: Trainer) -> None:
        if not isinstance(trainer, Trainer):
            raise cw.ArgumentTypeError(f"a schedule takes a trainer first; got {trainer!r}")
        self.trainer, handler = trainer, trainer.learning_rate.handler
        self._steps = cw.Variable(0, cw.DataType.FLOAT64, requires_grad=False, handler=handler)
        self._set(self._steps)

    def step(self) -> None:
        self._set(self._steps.assign(self._steps + 1))

    def restored(self) -> None:
        self._set(self._steps)

    def variables(self) -> Mapping[str, cw.Variable]:
        return {"step": self._steps}

    def _set(self, step: cw.Tensor) -> None:
        raise NotImplementedError


class OneCycleLR(Schedule):
    """Rises to `max_lr` and falls far below the start, along cosines (Smith and Topin, 2018).

    Momentum does the opposite. After `total_steps`, both stay where they ended.
    """

    def __init__(
        self,
        trainer: Trainer,
        max_lr: float,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        *,
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        integer, number = cw.arguments.integer, cw.arguments.number
        if total_steps is None:
            why = ", unless total_steps is given,"
            total_steps = integer(epochs, f"epochs{why}", 1)
            total_steps *= integer(steps_per_epoch, f"steps_per_epoch{why}", 1)
        self._last = integer(total_steps, "total_steps", least=1) - 1
        self._peak = number(pct_start, "pct_start", 0, 1) * total_steps - 1
        start = number(max_lr, "max_lr", 0, 1e30) / number(div_factor, "div_factor", 1e-30)
        self._rates = start, max_lr, start / number(final_div_factor, "final_div_factor", 1e-30)
        low, high = (
            number(base_momentum, "base_momentum", 0, 1),
            number(max_momentum, "max_momentum", 0, 1),
        )
        self._momenta = (high, low, high) if cycle_momentum else None
        super().__init__(trainer)

    def _set(self, step: cw.Tensor) -> None:
        self.trainer.learning_rate.assign(self._curve(step, *self._rates))
        if self._momenta and (momentum := getattr(self.trainer, "momentum", None)) is not None:
            momentum.assign(self._curve(step, *self._momenta))

    def _curve(self, step: cw.Tensor, start: float, peak: float, end: float) -> Any:
        value = peak + (end - peak) * _eased(step, self._peak, self._last)
        return (
            value + (start - peak) * (1 - _eased(step, 0, self._peak)) if self._peak > 0 else value
        )


def _eased(step: cw.Tensor, first: float, last: float) -> Any:
    """Goes from 0 at step `first` to 1 at step `last`, along half a cosine."""
    fraction = cw.minimum(cw.maximum((step - first) / max(last - first, 1e-9), 0), 1)
    return (1 - cw.cos(fraction * math.pi)) / 2
