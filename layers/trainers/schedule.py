"""What all schedules share. They compute on the device, so `step` may stand under `jit`."""

import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

import cudnnwrap as cw
from layers.state import Stateful, StateMismatchError
from layers.trainers.settings import state
from layers.trainers.trainer import Trainer

Arguments = dict[str, Any]
"""A number, or a list of them, by the name of the argument."""


class Schedule(Stateful):
    """Sets the learning rate of each of a trainer's groups. Call `step` after each of its steps."""

    _ARGUMENTS: ClassVar[tuple[str, ...]] = ()
    """Each is also an attribute, with an underscore in front."""
    _follows_last_rate = True

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = require_trainer(trainer)
        handler = trainer.learning_rate.handler
        self._steps = state(handler, 0)
        self._recorded = {name: state(handler, x) for name, x in self._arguments().items()}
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

    def variables(self) -> Mapping[str, cw.Variable]:
        named = {self._key(name): x for name, x in {"step": self._steps, **self._recorded}.items()}
        for index, group in enumerate(self.trainer.param_groups):  # each rate follows from the last
            named |= {f"{index}.lr": group.learning_rate, f"{index}.initial_lr": group.initial_lr}
        return named

    def adapted(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Arguments that the state does not record become NaN."""
        if [name for name in state if name.startswith(self._key(""))] == [self._key("step")]:
            unknown = {self._key(n): np.full(x.shape, np.nan) for n, x in self._recorded.items()}
            return {**state, **unknown}
        shapes = {name: x.shape for name, x in self.variables().items()}
        if self._follows_last_rate and shapes == {n: np.shape(x) for n, x in state.items()}:
            self._require_own_rates({name: np.asarray(x).tolist() for name, x in state.items()})
        return state

    def restored(self) -> None:
        saved = {name: x.tolist() for name, x in self._recorded.items()}
        for name, value in self._arguments().items():
            self._recorded[name].assign(np.array(value, np.float64))
        is_unknown = any(np.isnan(x).any() for x in saved.values())
        for index, group in enumerate(self.trainer.param_groups):
            group.rate_replacement = None
            if self._changes(saved) or not self._follows_last_rate:
                rate, new = group["lr"], float(self._curve(self._steps, group.initial_lr, index))
                if not (is_unknown and self._follows_last_rate) or self._runs_away(index, new):
                    # The group remembers it, since the trainer's state may be loaded after this.
                    group.rate_replacement = rate, new
                    group.learning_rate.assign(new)
        self._set_momentum(self._steps)

    def _require_own_rates(self, state: Mapping[str, Any]) -> None:
        """Moving to another curve would drop a factor from elsewhere, so there must be none."""
        saved = {name: state[self._key(name)] for name in self._recorded}
        if not (changes := self._changes(saved)):
            return
        earlier, step = self._with(saved), cw.full_like(self._steps, state[self._key("step")])
        for index in range(len(self.trainer.param_groups)):
            rate, initial = state[f"{index}.lr"], state[f"{index}.initial_lr"]
            own = float(earlier._curve(step, cw.full_like(step, initial), index))
            if not math.isclose(rate, own, rel_tol=1e-6, abs_tol=1e-12 * initial):
                raise StateMismatchError(
                    f"{type(self).__name__} cannot go on with other arguments "
                    f"({'; '.join(changes)}): the saved rate {rate:g} is not its own {own:g}, but "
                    "was also set by hand or by another schedule; give the same arguments"
                )

    def _runs_away(self, index: int, curve: float) -> bool:
        """Whether the rate is above the curve and still rising, as after other arguments."""
        rate = self.trainer.param_groups[index].learning_rate
        following = float(self._rate(self._steps + 1, rate, index))
        return following > float(rate) > curve * (1 + 1e-6)

    def _changes(self, saved: Arguments) -> list[str]:
        now = self._arguments()
        different = (name for name in now if not np.array_equal(saved[name], now[name]))
        return [f"{name} was {saved[name]}, and is {now[name]}" for name in different]

    def _key(self, name: str) -> str:
        return f"{type(self).__name__}.{name}"

    def _arguments(self) -> Arguments:
        return {name: getattr(self, f"_{name}") for name in self._ARGUMENTS}

    def _with(self, arguments: Arguments) -> Self:
        """A copy that has other arguments, and serves only for its `_curve`."""
        other = copy.copy(self)
        for name in self._ARGUMENTS:
            setattr(other, f"_{name}", arguments[name])
        return other

    def _curve(self, step: cw.Tensor, initial: cw.Tensor, index: int) -> Any:
        """The rate of group `index` at `step`, if nothing else has changed it since `initial`."""
        raise NotImplementedError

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


def require_trainer(trainer: object) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise cw.ArgumentTypeError(f"a schedule takes a trainer first; got {trainer!r}")
    return trainer
