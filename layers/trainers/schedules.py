"""The kinds of schedule."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import cudnnwrap as cw
from layers.trainers.schedule import Arguments, Schedule, require_trainer
from layers.trainers.settings import LARGEST, positive
from layers.trainers.trainer import Trainer

__all__ = ["CosineAnnealingLR", "LinearLR", "OneCycleLR", "Schedule", "SequentialLR", "StepLR"]

integer, number = cw.arguments.integer, cw.arguments.number


class StepLR(Schedule):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    _ARGUMENTS = "step_size", "gamma"

    def __init__(self, trainer: Trainer, step_size: int, gamma: float = 0.1) -> None:
        self._step_size = integer(step_size, "step_size", least=1)
        self._gamma = number(gamma, "gamma", 0, LARGEST)
        super().__init__(trainer)

    def _curve(self, step: cw.Tensor, initial: cw.Tensor, index: int) -> Any:
        return initial * self._gamma ** (step // self._step_size)

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        return cw.where((step > 0) & (step % self._step_size == 0), rate * self._gamma, rate)


class LinearLR(Schedule):
    """A warm-up: a factor on the rate goes straight from `start_factor` to `end_factor`."""

    _ARGUMENTS = "start_factor", "end_factor", "total_iters"

    def __init__(
        self,
        trainer: Trainer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self._start_factor = number(positive(start_factor, "start_factor"), "start_factor", 0, 1)
        self._end_factor = number(end_factor, "end_factor", 0, 1)
        self._total_iters = integer(total_iters, "total_iters", least=1)
        super().__init__(trainer)

    def _curve(self, step: cw.Tensor, initial: cw.Tensor, index: int) -> Any:
        return initial * self._factor(cw.minimum(step, self._total_iters))

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        before = cw.where(step > 0, self._factor(step - 1), 1)
        return cw.where(step > self._total_iters, rate, rate * self._factor(step) / before)

    def _factor(self, step: cw.Tensor) -> Any:
        rise = self._end_factor - self._start_factor
        return self._start_factor + rise * (step / self._total_iters)


class CosineAnnealingLR(Schedule):
    """Falls to `eta_min` along half a cosine in `T_max` steps, and then rises again."""

    _ARGUMENTS = "T_max", "eta_min"

    def __init__(self, trainer: Trainer, T_max: int, eta_min: float = 0.0) -> None:
        self._T_max = integer(T_max, "T_max", least=1)
        self._eta_min = number(eta_min, "eta_min", 0, LARGEST)
        super().__init__(trainer)

    def _curve(self, step: cw.Tensor, initial: cw.Tensor, index: int) -> Any:
        return self._eta_min + (initial - self._eta_min) * self._factor(step)

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        # At the bottom the rate tells nothing of the curve's height; the initial rate does.
        was_at_bottom = (step - 1 - self._T_max) % (2 * self._T_max) == 0
        height = cw.where(
            was_at_bottom,
            self.trainer.param_groups[index].initial_lr - self._eta_min,
            (rate - self._eta_min) / self._factor(step - 1),
        )
        return cw.where(step > 0, self._eta_min + height * self._factor(step), rate)

    def _factor(self, step: cw.Tensor) -> Any:
        # Equal to (1 + cos 2x) / 2, which would cancel to nothing near the bottom.
        return cw.cos(step * (math.pi / 2 / self._T_max)) ** 2


class OneCycleLR(Schedule):
    """Rises to `max_lr` and falls far below the start, along cosines (Smith and Topin, 2018).

    `max_lr` is one rate, or one for each group. Momentum does the opposite of the rate. After
    `total_steps`, both stay where they ended.
    """

    _ARGUMENTS = (
        *("max_lr", "total_steps", "pct_start", "div_factor", "final_div_factor"),
        *("cycle_momentum", "base_momentum", "max_momentum"),
    )
    _follows_last_rate = False

    def __init__(
        self,
        trainer: Trainer,
        max_lr: float | Sequence[float],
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
        groups = require_trainer(trainer).param_groups
        if total_steps is None:
            why = ", unless total_steps is given,"
            total_steps = integer(epochs, f"epochs{why}", 1)
            total_steps *= integer(steps_per_epoch, f"steps_per_epoch{why}", 1)
        self._total_steps = integer(total_steps, "total_steps", least=1)
        self._pct_start = number(pct_start, "pct_start", 0, 1)
        given = max_lr if isinstance(max_lr, (list, tuple)) else [max_lr] * len(groups)
        if len(given) != len(groups):
            raise cw.ArgumentError(f"max_lr has {len(given)} rates for {len(groups)} groups")
        self._max_lr = tuple(number(peak, "max_lr", 0, 1e30) for peak in given)
        self._div_factor = number(div_factor, "div_factor", 1e-30)
        self._final_div_factor = number(final_div_factor, "final_div_factor", 1e-30)
        self._cycle_momentum = bool(cycle_momentum)
        self._base_momentum = low = number(base_momentum, "base_momentum", 0, 1)
        self._max_momentum = high = number(max_momentum, "max_momentum", 0, 1)
        if cycle_momentum and "betas" in groups[0].names and max(low, high) == 1:
            raise cw.ArgumentError("base_momentum and max_momentum must be below 1, as betas are")
        super().__init__(trainer)
        for group, peak in zip(groups, self._max_lr):
            group.initial_lr.assign(peak / self._div_factor)

    def _curve(self, step: cw.Tensor, initial: cw.Tensor, index: int) -> Any:
        start = self._max_lr[index] / self._div_factor
        return self._cycle(step, start, self._max_lr[index], start / self._final_div_factor)

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        return self._curve(step, rate, index)

    def _momentum(self, step: cw.Tensor) -> Any:
        low, high = self._base_momentum, self._max_momentum
        return self._cycle(step, high, low, high) if self._cycle_momentum else None

    def _cycle(self, step: cw.Tensor, start: float, peak: float, end: float) -> Any:
        turn = self._pct_start * self._total_steps - 1
        value = peak + (end - peak) * _eased(step, turn, self._total_steps - 1)
        return value + (start - peak) * (1 - _eased(step, 0, turn)) if turn > 0 else value


class SequentialLR(Schedule):
    """Runs schedules in turn, such as a warm-up and then another. Step and save only this one.

    At each of the `milestones`, the next schedule starts from the initial rate.
    """

    def __init__(
        self, trainer: Trainer, schedulers: Sequence[Schedule], milestones: Sequence[int]
    ) -> None:
        groups = require_trainer(trainer).param_groups
        if not isinstance(schedulers, (list, tuple)) or not all(
            isinstance(x, Schedule) and x.trainer is trainer for x in schedulers
        ):
            raise cw.ArgumentTypeError("schedulers must be a list of this trainer's schedules")
        starts = 0, *cw.arguments.integers(milestones, "milestones")
        if len(starts) != len(schedulers) or any(a >= b for a, b in itertools.pairwise(starts)):
            raise cw.ArgumentError(
                "milestones must rise from 1 or more, with one between each two of the "
                f"{len(schedulers)} schedules; got {milestones}"
            )
        self._phases = tuple(zip(starts, schedulers))
        for group in groups:  # each schedule has already applied its first step
            group.learning_rate.assign(group.initial_lr)
        super().__init__(trainer)

    def _arguments(self) -> Arguments:
        arguments: Arguments = {}
        for position, (start, schedule) in enumerate(self._phases):
            own = {"first_step": start, **schedule._arguments()}
            arguments |= {f"{position}.{schedule._key(name)}": x for name, x in own.items()}
        return arguments

    def _with(self, arguments: Arguments) -> Self:
        other, phases = super()._with(arguments), []
        for position, (_, schedule) in enumerate(self._phases):
            prefix = f"{position}.{schedule._key('')}"
            own = {n.removeprefix(prefix): x for n, x in arguments.items() if n.startswith(prefix)}
            phases.append((own["first_step"], schedule._with(own)))
        other._phases = tuple(phases)
        return other

    def _curve(self, step: cw.Tensor, initial: cw.Tensor, index: int) -> Any:
        result = initial
        for start, schedule in self._phases:
            result = cw.where(step >= start, schedule._curve(step - start, initial, index), result)
        return result

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        initial, result = self.trainer.param_groups[index].initial_lr, rate
        for start, schedule in self._phases:
            own = schedule._rate(step - start, cw.where(step == start, initial, rate), index)
            result = cw.where(step >= start, own, result)
        return result

    def _momentum(self, step: cw.Tensor) -> Any:
        result = None
        for start, schedule in self._phases:
            if (own := schedule._momentum(step - start)) is not None:
                result = own if result is None else cw.where(step >= start, own, result)
        return result


def _eased(step: cw.Tensor, first: float, last: float) -> Any:
    """Goes from 0 at step `first` to 1 at step `last`, along half a cosine."""
    fraction = cw.minimum(cw.maximum((step - first) / max(last - first, 1e-9), 0), 1)
    return (1 - cw.cos(fraction * math.pi)) / 2
