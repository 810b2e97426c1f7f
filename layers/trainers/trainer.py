"""What all trainers share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import cudnnwrap as cw
from layers.state import Stateful
from layers.trainers.accumulation import Accumulator, UpdateMask
from layers.trainers.group import Parameters, ParamGroup, make_groups
from layers.trainers.limits import Gradients, clipped_by_norm, clipped_by_value
from layers.trainers.loss_scale import LossScale
from layers.trainers.settings import Projection, positive, widened
from layers.trainers.update import Rule, update

_CHECKS = {"clip_value": positive, "clip_norm": positive, "loss_scaling": cw.arguments.flag}
"""The check of each attribute that users may set. Each may also be None."""

BeforeUpdate = Callable[[Gradients, cw.Tensor | None], None]
"""Gets the gradients and, with loss scaling, whether the step is taken rather than skipped."""


class Penalties(NamedTuple):
    """The L1 and the L2 term that a trainer's decays would add to the loss, each a scalar."""

    l1: cw.Tensor
    l2: cw.Tensor


class OtherRanks(NamedTuple):
    """What the other ranks did before a data-parallel step, as booleans on the device."""

    present: UpdateMask
    """For each gradient that this rank did not compute, whether any rank did."""
    scaled: cw.Tensor | None
    """If this rank computed no gradient, whether any rank scaled its loss."""


class Trainer(Stateful):
    """The base of all trainers, as PyTorch's `Optimizer`. Use a subclass, such as `Adam`.

    A training step is `backward(loss)`, or `loss.backward()`, and then `step()`, which also clears
    the gradients. All of it computes on the device, so it may run under `cw.jit`.

    Args:
        params: the variables to train, such as `net.parameters()`; or a list of groups, each a dict
            with "params" and any settings of its own.
        settings: the arguments of the subclass's rule by name, such as "lr".
        maximize: steps along the gradients, not against them.
        l1_decay: adds `l1_decay * sign(w)` to the gradient.
        project: a function applied to each parameter after its update, such as `MaxNorm(3)`.
        clip_value: limits the size of each element of the gradients.
        clip_norm: limits the L2 norm of all gradients together.
        accumulate: with n, every n-th `step` updates, by the mean of the n gradients.
        loss_scaling: whether `backward` scales the loss; None does so where float16 is used.

    Attributes:
        param_groups: the groups. Read and set their settings as `param_groups[0]["lr"]`.
        parameters: the variables of all groups, in order.
        learning_rate: the first group's rate as a variable, which a jitted step can read.
        loss_scale: has the variables `scale`, the factor on the loss, and `skipped`, a count of
            steps.
        clip_value: as the argument. It may be set, as may the next two.
        clip_norm: as the argument.
        loss_scaling: as the argument.

    Example:
        >>> net = layers.Linear(2, 1)
        >>> trainer = layers.SGD(net.parameters(), lr=0.1)
        >>> x, y = cw.ones((4, 2)), cw.zeros((4, 1))
        >>> before = cw.mse_loss(net(x), y)
        >>> trainer.backward(before)
        >>> trainer.step()
        >>> cw.mse_loss(net(x), y).item() < before.item()
        True
    """

    def __init__(
        self,
        params: Parameters,
        settings: Mapping[str, Any],
        *,
        maximize: bool = False,
        l1_decay: float = 0.0,
        project: Projection | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        loss_scaling: bool | None = None,
    ) -> None:
        self.clip_value, self.clip_norm, self.loss_scaling = clip_value, clip_norm, loss_scaling
        batches = cw.arguments.integer(accumulate, "accumulate", least=1)
        defaults = {**settings, "l1_decay": l1_decay, "maximize": maximize, "project": project}
        self.param_groups = make_groups(params, defaults)
        for group in self.param_groups:
            self._init_group(group)
        self.parameters = tuple(x for group in self.param_groups for x in group.parameters)
        for parameter in self.parameters:
            parameter.gradient.has_trainer = True
        self.learning_rate = self.param_groups[0].learning_rate
        self.loss_scale = LossScale(self.learning_rate.handler)
        self._was_scaled = False
        """Whether a `backward` since the last step scaled its loss."""
        self._accumulator = Accumulator(self.parameters, batches) if batches > 1 else None
        self._other_ranks: OtherRanks | None = None
        self._backed_up: tuple[cw.Variable, ...] = ()
        """The variables to restore if the next step is skipped, such as running statistics."""
        self._before_update: BeforeUpdate | None = None
        """How `fit` sees the gradients as the rule will: averaged over the ranks, and clipped."""
        self._enable_undo()

    def _init_group(self, group: ParamGroup) -> None:
        """Checks the group's settings, and allocates the moments that they need."""
        raise NotImplementedError

    def _rule(self, group: ParamGroup) -> Rule:
        """The rule for the group's next step."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        groups = self.__dict__.get("param_groups")
        if groups and name != "lr" and name in groups[0].names:
            raise cw.ArgumentError(f"{name} belongs to a group: set param_groups[n][{name!r}]")
        if name in _CHECKS and value is not None:
            value = _CHECKS[name](value, name)
        super().__setattr__(name, value)
        if groups and name == "loss_scaling":
            self._enable_undo()

    def _enable_undo(self) -> None:
        """Makes forward passes keep the values that they overwrite, if a step may be skipped."""
        if self.scales_loss:
            cw.undo.enable(self.learning_rate.handler)

    @property
    def scales_loss(self) -> bool:
        """Whether `backward` would scale the loss here, so that the step might be skipped."""
        scaling = self.loss_scaling
        return self.loss_scale._is_needed(self.parameters) if scaling is None else scaling

    @property
    def accumulate(self) -> int:
        """How many calls of `step` make one update, with the mean of their gradients."""
        return self._accumulator.batches if self._accumulator else 1

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it keeps the other groups' ratios to it."""
        return float(self.learning_rate)

    @lr.setter
    def lr(self, value: float | cw.Tensor) -> None:
        first, *others = self.param_groups
        if not others:  # keeping the old rate would make the write copy it
            first["lr"] = value
            return
        before = first.learning_rate.detach()
        first["lr"] = value
        for group in others:  # a rate of 0 has no ratios, so the initial ones are used
            initial = cw.where(first.initial_lr > 0, group.initial_lr / first.initial_lr, 1)
            ratio = cw.where(before > 0, group.learning_rate / before, initial)
            group["lr"] = first.learning_rate * ratio

    def variables(self) -> Mapping[str, cw.Variable]:
        """The settings, step counts, moments and loss scale, by their names in a checkpoint."""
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
        return named | accumulated | self.loss_scale._variables()

    def _masters(self) -> dict[str, cw.Variable]:
        """The float32 copies of half parameters, by their names in a checkpoint."""
        masters = (x for group in self.param_groups for x in group.masters)
        return {f"{n}.master": x for n, x in enumerate(masters) if x is not None}

    def _adapt_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the state with exactly the float32 master copies that this trainer keeps.

        They may differ, since the weights may have been saved in another type.

        Args:
            state: the saved values by name.
        """
        if f"{type(self).__name__}.0.step" not in state:
            return state
        own = self._masters()
        possible = {f"{n}.master" for n in range(len(self.parameters))}
        # A copy that does not round to its weight is ignored, so zeros stand for no copy.
        absent = {name: np.zeros(x.shape, x.dtype) for name, x in own.items() if name not in state}
        return absent | {n: x for n, x in state.items() if n in own or n not in possible}

    def restored(self) -> None:
        for group in self.param_groups:
            group.reload_settings()

    def penalties(self) -> Penalties:
        """The loss terms whose gradients the decays add, over all weights that are not frozen.

        Returns:
            Two scalar tensors with no gradient history: `l1`, which is `l1_decay * sum(abs(w))`,
            and `l2`, which is `weight_decay / 2 * sum(w ** 2)`.
        """
        l1 = l2 = cw.zeros_like(self.learning_rate)
        for group in self.param_groups:
            decays = group["l1_decay"], group["weight_decay"]
            for weight in (x for x in group.parameters if x.requires_grad and any(decays)):
                axes = tuple(range(weight.ndim))
                parts = cw.updates.penalties(widened(weight.detach()), *decays, axes)
                l1, l2 = l1 + parts[0].reshape(()), l2 + parts[1].reshape(())
        return Penalties(l1, l2)

    def zero_grad(self) -> None:
        """Sets the gradients to None, as `step` also does. The sums for `accumulate` stay."""
        for parameter in self.parameters:
            parameter.grad = None
        self._was_scaled, self._backed_up = False, ()

    def backward(self, loss: cw.Tensor) -> None:
        """Adds the loss's gradients to the `grad` of this trainer's parameters, and to no others.

        With loss scaling, `grad` still holds unscaled gradients, and the next `step` is skipped
        unless they are all finite.

        Args:
            loss: a floating-point tensor of one element.
        """
        if not isinstance(loss, cw.Tensor):
            raise cw.ArgumentTypeError(f"backward takes a tensor; got {type(loss).__name__}")
        if loss.size != 1 or not loss.dtype.is_float:
            raise cw.ShapeError(
                f"a loss is one real number; got {loss.dtype} of shape {loss.shape}"
            )
        # The forward pass may have run in an autocast block that has ended by now.
        by_default = self.loss_scaling is None and loss.has_gradient_through(cw.DataType.FLOAT16)
        if self.scales_loss or by_default:
            self._backed_up += cw.undo.back_up(loss, self._backed_up)
            self.loss_scale._backward(loss, self.parameters)
            self._was_scaled = True
        else:
            loss.backward(inputs=self.parameters)

    def step(self) -> None:
        """Updates the parameters by their gradients, and sets those to None.

        It applies `accumulate`, `clip_value`, `clip_norm`, `maximize`, the decays, the rule and
        `project`, in this order. Parameters that are frozen or have no gradient are skipped.

        Raises:
            StateError: a parameter has been replaced in its network since the trainer was made.
        """
        gradients, was_scaled = self._take_gradients(), self._was_scaled
        backed_up = self._backed_up
        if was_scaled:
            self._was_scaled, self._backed_up = False, ()
        if not gradients:
            return
        present, scaled = self._other_ranks or ({}, None)
        is_checked = was_scaled or scaled is not None
        finite = self.loss_scale._check_and_adjust(gradients, scaled) if is_checked else None
        for variable in backed_up:
            assert finite is not None and variable.backup is not None
            variable.assign(cw.where(finite, variable, variable.backup))
        mask: UpdateMask = present
        if self._accumulator:
            gradients, mask = self._accumulator.add(gradients, finite, present)
        elif finite is not None:
            mask = {x: finite & present[x] if x in present else finite for x in gradients}
        if self.clip_value is not None:
            gradients = clipped_by_value(gradients, self.clip_value)
        if self.clip_norm is not None:
            gradients = clipped_by_norm(gradients, self.clip_norm)
        if self._before_update:
            self._before_update(gradients, finite)
        for group in self.param_groups:
            self._update_group(group, gradients, mask)

    def _take_gradients(self) -> Gradients:
        """Clears all gradients, and returns those of the parameters that are to be trained."""
        for position, parameter in enumerate(self.parameters):
            if parameter.retired and parameter.grad is None:
                raise cw.StateError(
                    f"parameter {position} of this trainer, of shape {parameter.shape}, has been "
                    "replaced in its network (by assignment or astype); make a new trainer"
                )
        gradients = {}
        for parameter in self.parameters:
            if (gradient := parameter.take_grad()) is not None and parameter.requires_grad:
                gradients[parameter] = gradient
        return gradients

    def _update_group(self, group: ParamGroup, gradients: Gradients, mask: UpdateMask) -> None:
        """Counts a step for each parameter that is updated, and applies the rule to it."""
        indices = [index for index, x in enumerate(group.parameters) if x in gradients]
        if not indices:
            return
        rule = self._rule(group)
        if len(indices) == len(group.parameters) and not mask:
            update(group, indices, rule, gradients, mask, counts_step=True)
            return
        group.steps.assign(group.steps + _increments(group, gradients, mask))
        if all(x in gradients or not x.requires_grad for x in group.parameters):
            update(group, indices, rule, gradients, mask)
            return
        # Other parameters may be left out at each step, and each choice would cost a compile.
        for index in indices:
            update(group, [index], rule, gradients, mask)


def _increments(group: ParamGroup, gradients: Gradients, mask: UpdateMask) -> Any:
    """For each parameter of the group, whether this step updates it."""
    if not mask:
        return np.array([x in gradients for x in group.parameters], bool)
    like = next(iter(mask.values()))
    never, always = cw.zeros_like(like), cw.ones_like(like)
    return cw.stack([mask.get(x, always if x in gradients else never) for x in group.parameters])
