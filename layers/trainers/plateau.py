"""The schedule that follows a metric."""

import math
import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

import cudnnwrap as cw
from layers.state import StateMismatchError
from layers.trainers.schedule import Arguments, Schedule, for_each_group
from layers.trainers.settings import FLOAT32_MAX, state_variable
from layers.trainers.trainer import Trainer

integer, number, one_of = cw.arguments.integer, cw.arguments.number, cw.arguments.one_of


class _Default(str):
    """A default that can be told from the same word given as an argument."""


_DEFAULT_MODE: Any = _Default("min")


class ReduceLROnPlateau(Schedule):
    """Multiplies the learning rate by `factor` when a metric has stopped improving.

    Call `step(metric)` after each validation. `fit` does so once after each epoch, and not after
    each batch. It goes on from a rate that you or another schedule set in between.

    Args:
        trainer: the trainer whose groups' rates it sets.
        mode: "min" if lower values of the metric are better, or "max" if higher ones are. It
            must be given unless `monitor` is a loss.
        factor: the factor of each change, from 0 to below 1.
        patience: how many steps in a row may fail to improve. One more lowers the rate.
        threshold: by how much a value must beat the best so far, to count as an improvement.
        threshold_mode: "rel" if `threshold` is a share of the best value, or "abs" if it is not.
        cooldown: how many steps after a change are not counted against `patience`.
        min_lr: the lowest rate, or a list with one for each group.
        eps: a change of the rate that is no larger than this is left out.
        monitor: the entry of the history that `fit` passes to `step`, such as "loss", "accuracy"
            or the name of a metric.

    Attributes:
        monitor: as the argument.

    Example:
        >>> trainer = layers.SGD([cw.Variable(0.0)], lr=1)
        >>> schedule = layers.ReduceLROnPlateau(trainer, factor=0.5, patience=1)
        >>> rates = []
        >>> for loss in (3.0, 2.0, 2.5, 2.0, 1.0):
        ...     schedule.step(loss)
        ...     rates.append(trainer.lr)
        >>> rates
        [1.0, 1.0, 1.0, 0.5, 0.5]
    """

    _needs_metric = True

    def __init__(
        self,
        trainer: Trainer,
        mode: Literal["min", "max"] = _DEFAULT_MODE,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
        *,
        monitor: str = "validation_loss",
    ) -> None:
        min_lrs = for_each_group(trainer, min_lr, "min_lr", "rates")
        self._min_lr = tuple(number(least, "min_lr", 0, FLOAT32_MAX) for least in min_lrs)
        self._sign = 1 if one_of(mode, "mode", ("min", "max")) == "max" else -1
        self._factor = number(factor, "factor")
        if not 0 <= self._factor < 1:
            raise cw.ArgumentError(f"factor must be from 0 to below 1; got {factor}")
        self._patience = integer(patience, "patience", least=0)
        self._threshold = number(threshold, "threshold", 0, FLOAT32_MAX)
        self._is_relative = one_of(threshold_mode, "threshold_mode", ("rel", "abs")) == "rel"
        self._cooldown = integer(cooldown, "cooldown", least=0)
        self._eps = number(eps, "eps", 0, FLOAT32_MAX)
        if not isinstance(monitor, str):
            raise cw.ArgumentTypeError(f'monitor must be a name, such as "loss"; got {monitor!r}')
        if (monitor, mode) == ("accuracy", "min"):
            raise cw.ArgumentError('a higher accuracy is better, so monitor it with mode="max"')
        if mode is _DEFAULT_MODE and monitor not in ("loss", "validation_loss"):
            raise cw.ArgumentError(
                f'for {monitor!r}, say which is better: mode="min" or mode="max"'
            )
        self.monitor = monitor
        super().__init__(trainer)
        self._best, self._bad_steps, self._cooldown_left = (
            state_variable(self._steps.handler, x) for x in (-self._sign * math.inf, 0, 0)
        )

    def step(self, metrics: float | cw.Tensor | None = None) -> None:
        """Takes the metric's next value, and lowers the rates if it is time, all on the device.

        Args:
            metrics: a number or, also under `jit`, a tensor of one element. NaN is no improvement.
        """
        value, margin = self._checked_metric(metrics), self._sign * self._threshold
        bar = self._best * (1 + margin) if self._is_relative else self._best + margin
        is_better = value > bar if self._sign > 0 else value < bar
        bad_steps = cw.where(is_better | (self._cooldown_left > 0), 0, self._bad_steps + 1)
        is_due = bad_steps > self._patience
        for group, least in zip(self.trainer.param_groups, self._min_lr):
            rate = group.learning_rate
            lower = cw.maximum(rate * self._factor, least)
            rate.assign(cw.where(is_due & (rate - lower > self._eps), lower, rate))
        self._best.assign(cw.where(is_better, value, self._best))
        self._bad_steps.assign(cw.where(is_due, 0, bad_steps))
        cooldown_left = cw.maximum(self._cooldown_left - 1, 0)
        self._cooldown_left.assign(cw.where(is_due, self._cooldown, cooldown_left))
        self._steps.assign(self._steps + 1)

    def _checked_metric(self, value: Any) -> cw.Tensor:
        """The metric as a float64 scalar on the trainer's device."""
        if isinstance(value, cw.Tensor) and value.size == 1:
            return value.detach().reshape(()).astype(self._best.dtype)
        if isinstance(value, numbers.Real) or (isinstance(value, np.ndarray) and value.size == 1):
            return cw.full_like(self._best, float(np.asarray(value).item()))
        raise cw.ArgumentTypeError(
            "ReduceLROnPlateau.step takes one number, such as the validation loss; "
            f"got {value!r:.80}"
        )

    def variables(self) -> Mapping[str, cw.Variable]:
        own = {
            "best": self._best,
            "num_bad_epochs": self._bad_steps,
            "cooldown_counter": self._cooldown_left,
        }
        return {**super().variables(), **{self._state_name(name): x for name, x in own.items()}}

    def _arguments(self) -> Arguments:
        """Only those that give the best value its meaning. The others may change on resuming."""
        return {"mode": self._sign, "monitor": zlib.crc32(self.monitor.encode())}

    def _adapt_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        for name, now in self._arguments().items():
            if not np.array_equal(state.get(self._state_name(name), now), now):
                raise StateMismatchError(
                    f"ReduceLROnPlateau was saved with another {name}, so its best value does not "
                    f"apply; give the same {name}, or load the rest without the schedule"
                )
        return state

    def _next_rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        return rate
