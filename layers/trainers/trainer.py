"""What all trainers share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import cudnnwrap as cw
from layers.state import Stateful
from layers.trainers.accumulation import Accumulator, Wanted
from layers.trainers.group import Parameters, ParamGroup, groups_of
from layers.trainers.limits import Gradients, clipped_by_norm, clipped_by_value
from layers.trainers.loss_scale import LossScale
from layers.trainers.settings import Options, flag, positive, widened
from layers.trainers.update import Rule, update

_OF_GROUPS = {"l1_decay": 0.0, "maximize": False, "project": None}
_CHECKS = {"clip_value": positive, "clip_norm": positive, "loss_scaling": flag}


class Penalties(NamedTuple):
    l1: cw.Tensor
    l2: cw.Tensor


class Elsewhere(NamedTuple):
    """What other ranks did before a step. Only the device knows it."""

    exist: Wanted
    """For each gradient that this rank did not compute, whether any did."""
    scaled: cw.Tensor | None
    """If this rank computed none, whether any scaled its loss."""


class Trainer(Stateful):
    """Moves parameters against their gradients. Those without a gradient are skipped."""

    def __init__(self, params: Parameters, settings: Mapping[str, Any], options: Options) -> None:
        given: dict[str, Any] = dict(options)
        if unknown := given.keys() - Options.__annotations__.keys():
            names = ", ".join([*settings, *Options.__annotations__])
            raise cw.ArgumentTypeError(f"{type(self).__name__} takes {names}; got {min(unknown)}")
        self.clip_value = options.get("clip_value")
        self.clip_norm = options.get("clip_norm")
        self.loss_scaling = options.get("loss_scaling")
        batches = cw.arguments.integer(options.get("accumulate", 1), "accumulate", least=1)
        shared = {name: given.get(name, default) for name, default in _OF_GROUPS.items()}
        self.param_groups = groups_of(params, {**settings, **shared})
        for group in self.param_groups:
            self._prepare(group)
        self.parameters = tuple(x for group in self.param_groups for x in group.parameters)
        for parameter in self.parameters:
            parameter.gradient.has_trainer = True
        self.learning_rate = self.param_groups[0].learning_rate
        """A variable, so that a jitted step follows it, and a schedule can run inside one."""
        self.loss_scale, self._was_scaled = LossScale(self.learning_rate.handler), False
        self._accumulator = Accumulator(self.parameters, batches) if batches > 1 else None
        self._elsewhere: Elsewhere | None = None
        self._backed_up: tuple[cw.Variable, ...] = ()
        """What the forward passes of the coming step wrote, such as running statistics."""
        self._prepare_for_skips()

    def _prepare(self, group: ParamGroup) -> None:
        """Check the group's settings, and make the moments that they need."""
        raise NotImplementedError

    def _rule(self, group: ParamGroup) -> Rule:
        """The rule for this step, which `group.steps` already counts."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        groups = self.__dict__.get("param_groups")
        if groups and name != "lr" and name in groups[0].names:
            raise cw.ArgumentError(f"{name} belongs to a group: set param_groups[n][{name!r}]")
        is_checked = name in _CHECKS and value is not None
        super().__setattr__(name, _CHECKS[name](value, name) if is_checked else value)
        if groups and name == "loss_scaling":
            self._prepare_for_skips()

    def _prepare_for_skips(self) -> None:
        if self.scales_loss:
            cw.undo.enable(self.learning_rate.handler)

    @property
    def scales_loss(self) -> bool:
        """Whether `backward` would scale the loss here, so that the step might be skipped."""
        scaling = self.loss_scaling
        return self.loss_scale.is_needed(self.parameters) if scaling is None else scaling

    @property
    def accumulate(self) -> int:
        """How many calls of `step` make one update, with the mean of their gradients."""
        return self._accumulator.batches if self._accumulator else 1

    @property
    def lr(self) -> float:
        """The first group's rate. When it is set, the other groups' keep their ratios to it."""
        return float(self.learning_rate)

    @lr.setter
    def lr(self, value: float | cw.Tensor) -> None:
        first, *others = self.param_groups
        before = first.learning_rate.detach()
        first["lr"] = value
        for group in others:  # a rate of 0 has no ratios, so the initial ones stand in
            initial = cw.where(first.initial_lr > 0, group.initial_lr / first.initial_lr, 1)
            ratio = cw.where(before > 0, group.learning_rate / before, initial)
            group["lr"] = first.learning_rate * ratio

    def variables(self) -> Mapping[str, cw.Variable]:
        named: dict[str, cw.Variable] = {}
        for number, group in enumerate(self.param_groups):
            own = {**group.settings, "initial_lr": group.initial_lr, "step": group.steps}
            # The kind is part of the names, so that another kind's state does not fit.
            named |= {f"{type(self).__name__}.{number}.{name}": x for name, x in own.items()}
        moments = (zip(g.moment_names, own) for g in self.param_groups for own in g.moments)
        for position, pairs in enumerate(moments):
            named |= {f"{position}.{name}": moment for name, moment in pairs}
        named |= self._masters()
        accumulated = self._accumulator.variables() if self._accumulator else {}
        return named | accumulated | self.loss_scale.variables()

    def _masters(self) -> dict[str, cw.Variable]:
        masters = (x for group in self.param_groups for x in group.masters)
        return {f"{n}.master": x for n, x in enumerate(masters) if x is not None}

    def adapted(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Float32 copies are optional, since the weights may have been saved in another type."""
        if f"{type(self).__name__}.0.step" not in state:
            return state
        own, possible = self._masters(), {f"{n}.master" for n in range(len(self.parameters))}
        # A copy that does not round to its weight is ignored, so zeros stand for no copy.
        absent = {name: np.zeros(x.shape, x.dtype) for name, x in own.items() if name not in state}
        return absent | {n: x for n, x in state.items() if n in own or n not in possible}

    def restored(self) -> None:
        for group in self.param_groups:
            group.restored()

    def penalties(self) -> Penalties:
        """`l1_decay * sum(abs(w))` and `weight_decay / 2 * sum(w ** 2)`, of unfrozen weights."""
        l1 = l2 = cw.zeros_like(self.learning_rate)
        for group in self.param_groups:
            decays = group["l1_decay"], group["weight_decay"]
            for weight in (x for x in group.parameters if x.requires_grad and any(decays)):
                axes = tuple(range(weight.ndim))
                parts = cw.updates.penalties(widened(weight.detach()), *decays, axes)
                l1, l2 = l1 + parts[0].reshape(()), l2 + parts[1].reshape(())
        return Penalties(l1, l2)

    def zero_grad(self) -> None:
        """Drop the gradients. What earlier steps have accumulated stays."""
        for parameter in self.parameters:
            parameter.grad = None
        self._was_scaled, self._backed_up = False, ()

    def backward(self, loss: cw.Tensor) -> None:
        """Add the loss's gradients to those of this trainer's parameters, and to no others.

        With loss scaling, the next `step()` is skipped unless they are all finite.
        """
        if not isinstance(loss, cw.Tensor):
            raise cw.ArgumentTypeError(f"backward takes a tensor; got {type(loss).__name__}")
        if loss.size != 1 or not loss.dtype.is_float:
            raise cw.ShapeError(
                f"a loss is one real number; got {loss.dtype} of shape {loss.shape}"
            )
        # The forward pass may have run in an autocast block that has ended by now.
        by_default = self.loss_scaling is None and loss.gradient_passes(cw.DataType.FLOAT16)
        if self.scales_loss or by_default:
            self._backed_up += cw.undo.back_up(loss, self._backed_up)
            self.loss_scale.backward(loss, self.parameters)
            self._was_scaled = True
        else:
            loss.backward(inputs=self.parameters)

    def step(self) -> None:
        """Apply the gradients, and set them to None."""
        gradients, was_scaled = self._take_gradients(), self._was_scaled
        backed_up = self._backed_up
        if was_scaled:
            self._was_scaled, self._backed_up = False, ()
        if not gradients:
            return
        exist, scaled = self._elsewhere or ({}, None)
        judged = was_scaled or scaled is not None
        finite = self.loss_scale.judge(gradients, scaled) if judged else None
        for variable in backed_up:
            assert finite is not None and variable.backup is not None
            variable.assign(cw.where(finite, variable, variable.backup))
        wanted: Wanted = exist
        if self._accumulator:
            gradients, wanted = self._accumulator.add(gradients, finite, exist)
        elif finite is not None:
            wanted = {x: finite & exist[x] if x in exist else finite for x in gradients}
        if self.clip_value is not None:
            gradients = clipped_by_value(gradients, self.clip_value)
        if self.clip_norm is not None:
            gradients = clipped_by_norm(gradients, self.clip_norm)
        for group in self.param_groups:
            self._apply(group, gradients, wanted)

    def _take_gradients(self) -> Gradients:
        for position, parameter in enumerate(self.parameters):
            if parameter.retired and parameter.grad is None:
                raise cw.StateError(
                    f"parameter {position} of this trainer, of shape {parameter.shape}, has been "
                    "replaced in its network (by assignment or astype); make a new trainer"
                )
        taken = {parameter: parameter.take_grad() for parameter in self.parameters}
        return {x: g for x, g in taken.items() if g is not None and x.requires_grad}

    def _apply(self, group: ParamGroup, gradients: Gradients, wanted: Wanted) -> None:
        moving = np.array([x in gradients for x in group.parameters], bool)
        if not moving.any():
            return
        counted: Any = 1 if moving.all() else moving
        if wanted:
            like = next(iter(wanted.values()))
            known = cw.zeros_like(like), cw.ones_like(like)
            counted = cw.stack([wanted.get(x, known[x in gradients]) for x in group.parameters])
        group.steps.assign(group.steps + counted)
        rule = self._rule(group)
        for index, parameter in enumerate(group.parameters):
            if parameter in gradients:
                update(group, index, rule, gradients[parameter], wanted.get(parameter))
