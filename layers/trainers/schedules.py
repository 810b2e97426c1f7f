"""Schedules. They compute on the device, so `step` may stand inside a jitted function."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import cudnnwrap as cw
from layers.state import Stateful
from layers.trainers.settings import LARGEST, positive, state
from layers.trainers.trainer import Trainer

integer, number = cw.arguments.integer, cw.arguments.number


class Schedule(Stateful):
    """Sets the learning rate of each of a trainer's groups. Call `step` after each of its steps."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = _require_trainer(trainer)
        self._steps = state(trainer.learning_rate.handler, 0)
        for group in trainer.param_groups:
            if not group.is_scheduled:
                group.initial_lr.assign(group.learning_rate)
                group.is_scheduled = True
        self._set(self._steps)

    def step(self) -> None:
        """Counts one step and sets the rates, on the device, so it may be called under `jit`."""
        self._set(self._steps.assign(self._steps + 1))

    def get_last_lr(self) -> list[float]:
        """The rate of each group."""
        return [group["lr"] for group in self.trainer.param_groups]

    def restored(self) -> None:
        self._set_momentum(self._steps)

    def variables(self) -> Mapping[str, cw.Variable]:
        named = {f"{type(self).__name__}.step": self._steps}
        for index, group in enumerate(self.trainer.param_groups):  # each rate follows from the last
            named |= {f"{index}.lr": group.learning_rate, f"{index}.initial_lr": group.initial_lr}
        return named

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        """The rate of group `index` at `step`, which counts from 0, given the rate before."""
        raise NotImplementedError

    def _momentum(self, step: cw.Tensor) -> Any:
        """The momentum at `step`, or None to leave it alone."""
        return None

    def _set(self, step: cw.Tensor) -> None:
        for index, group in enumerate(self.trainer.param_groups):
            group.learning_rate.assign(self._rate(step, group.learning_rate, index))
        self._set_momentum(step)

    def _set_momentum(self, step: cw.Tensor) -> None:
        if (value := self._momentum(step)) is not None:
            for group in self.trainer.param_groups:
                if (momentum := group.momentum()) is not None:
                    momentum.assign(value)


class StepLR(Schedule):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, trainer: Trainer, step_size: int, gamma: float = 0.1) -> None:
        self._size = integer(step_size, "step_size", least=1)
        self._gamma = number(gamma, "gamma", 0, LARGEST)
        super().__init__(trainer)

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        return cw.where((step > 0) & (step % self._size == 0), rate * self._gamma, rate)


class LinearLR(Schedule):
    """A warm-up: a factor on the rate goes straight from `start_factor` to `end_factor`."""

    def __init__(
        self,
        trainer: Trainer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self._start = number(positive(start_factor, "start_factor"), "start_factor", 0, 1)
        self._end = number(end_factor, "end_factor", 0, 1)
        self._length = integer(total_iters, "total_iters", least=1)
        super().__init__(trainer)

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        before = cw.where(step > 0, self._factor(step - 1), 1)
        return cw.where(step > self._length, rate, rate * self._factor(step) / before)

    def _factor(self, step: cw.Tensor) -> Any:
        return self._start + (self._end - self._start) * (step / self._length)


class CosineAnnealingLR(Schedule):
    """Falls to `eta_min` along half a cosine in `T_max` steps, and then rises again."""

    def __init__(self, trainer: Trainer, T_max: int, eta_min: float = 0.0) -> None:
        self._length = integer(T_max, "T_max", least=1)
        self._least = number(eta_min, "eta_min", 0, LARGEST)
        super().__init__(trainer)

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        # At the bottom the rate tells nothing of the curve's height; the initial rate does.
        was_at_bottom = (step - 1 - self._length) % (2 * self._length) == 0
        height = cw.where(
            was_at_bottom,
            self.trainer.param_groups[index].initial_lr - self._least,
            (rate - self._least) / self._factor(step - 1),
        )
        return cw.where(step > 0, self._least + height * self._factor(step), rate)

    def _factor(self, step: cw.Tensor) -> Any:
        # Equal to (1 + cos 2x) / 2, which would cancel to nothing near the bottom.
        return cw.cos(step * (math.pi / 2 / self._length)) ** 2


class OneCycleLR(Schedule):
    """Rises to `max_lr` and falls far below the start, along cosines (Smith and Topin, 2018).

    `max_lr` is one rate, or one for each group. Momentum does the opposite of the rate. After
    `total_steps`, both stay where they ended.
    """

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
        groups = _require_trainer(trainer).param_groups
        if total_steps is None:
            why = ", unless total_steps is given,"
            total_steps = integer(epochs, f"epochs{why}", 1)
            total_steps *= integer(steps_per_epoch, f"steps_per_epoch{why}", 1)
        self._last = integer(total_steps, "total_steps", least=1) - 1
        self._peak = number(pct_start, "pct_start", 0, 1) * total_steps - 1
        given = max_lr if isinstance(max_lr, (list, tuple)) else [max_lr] * len(groups)
        if len(given) != len(groups):
            raise cw.ArgumentError(f"max_lr has {len(given)} rates for {len(groups)} groups")
        peaks = [number(peak, "max_lr", 0, 1e30) for peak in given]
        rise = number(div_factor, "div_factor", 1e-30)
        fall = number(final_div_factor, "final_div_factor", 1e-30)
        self._rates = tuple((peak / rise, peak, peak / rise / fall) for peak in peaks)
        low = number(base_momentum, "base_momentum", 0, 1)
        high = number(max_momentum, "max_momentum", 0, 1)
        if cycle_momentum and "betas" in groups[0].names and max(low, high) == 1:
            raise cw.ArgumentError("base_momentum and max_momentum must be below 1, as betas are")
        self._momenta = (high, low, high) if cycle_momentum else None
        super().__init__(trainer)
        for group, (start, _, _) in zip(groups, self._rates):
            group.initial_lr.assign(start)

    def restored(self) -> None:
        self._set(self._steps)  # the run may go on with other total_steps

    def _rate(self, step: cw.Tensor, rate: cw.Tensor, index: int) -> Any:
        return self._curve(step, *self._rates[index])

    def _momentum(self, step: cw.Tensor) -> Any:
        return self._curve(step, *self._momenta) if self._momenta else None

    def _curve(self, step: cw.Tensor, start: float, peak: float, end: float) -> Any:
        value = peak + (end - peak) * _eased(step, self._peak, self._last)
        return (
            value + (start - peak) * (1 - _eased(step, 0, self._peak)) if self._peak > 0 else value
        )


class SequentialLR(Schedule):
    """Runs schedules in turn, such as a warm-up and then another. Step and save only this one.

    At each of the `milestones`, the next schedule starts from the initial rate.
    """

    def __init__(
        self, trainer: Trainer, schedulers: Sequence[Schedule], milestones: Sequence[int]
    ) -> None:
        groups = _require_trainer(trainer).param_groups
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


def _require_trainer(trainer: object) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise cw.ArgumentTypeError(f"a schedule takes a trainer first; got {trainer!r}")
    return trainer


def _eased(step: cw.Tensor, first: float, last: float) -> Any:
    """Goes from 0 at step `first` to 1 at step `last`, along half a cosine."""
    fraction = cw.minimum(cw.maximum((step - first) / max(last - first, 1e-9), 0), 1)
    return (1 - cw.cos(fraction * math.pi)) / 2
