"""Adagrad (Duchi and others, 2011) and Adadelta (Zeiler, 2012)."""

from collections.abc import Mapping
from typing import Any

import cudnnwrap as cw
from layers.trainers.group import Parameters, ParamGroup
from layers.trainers.settings import Projection
from layers.trainers.trainer import Trainer
from layers.trainers.update import Rule


class Adagrad(Trainer):
    """Adagrad (Duchi and others, 2011), as PyTorch's: steps shrink as squared gradients add up.

    At step `t` = 1, 2, ... of a weight `w` with gradient `g`:

        s = s + g ** 2
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Args:
        params: the variables to train, such as `net.parameters()`; or a list of groups, each a dict
            with "params" and any settings of its own.
        lr: the learning rate.
        lr_decay: how fast the learning rate falls with `t`.
        weight_decay: adds `weight_decay * w` to the gradient.
        initial_accumulator_value: the first value of `s`.
        eps: added to the denominator, so that it is never zero.
        maximize: steps along the gradients, not against them.
        l1_decay: adds `l1_decay * sign(w)` to the gradient.
        project: a function applied to each parameter after its update, such as `MaxNorm(3)`.
        clip_value: limits the size of each element of the gradients.
        clip_norm: limits the L2 norm of all gradients together.
        accumulate: with n, every n-th `step` updates, by the mean of the n gradients.
        loss_scaling: whether `backward` scales the loss; None does so where float16 is used.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        l1_decay: float = 0.0,
        project: Projection | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        loss_scaling: bool | None = None,
    ) -> None:
        settings = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        super().__init__(
            params,
            settings,
            maximize=maximize,
            l1_decay=l1_decay,
            project=project,
            clip_value=clip_value,
            clip_norm=clip_norm,
            accumulate=accumulate,
            loss_scaling=loss_scaling,
        )

    def _init_group(self, group: ParamGroup) -> None:
        group.allocate_moments("sum", start=group["initial_accumulator_value"])

    def _rule(self, group: ParamGroup) -> Rule:
        return Rule(cw.updates.adagrad, _decayed_rate, ("eps",))


def _decayed_rate(steps: Any, settings: Mapping[str, Any]) -> tuple[Any, ...]:
    return (cw.updates.adagrad_rate(steps, settings["lr"], settings["lr_decay"]),)


class Adadelta(Trainer):
    """Adadelta (Zeiler, 2012), as PyTorch's: scales gradients by the RMS of steps over their own.

    For a weight `w` with gradient `g`, and running means `v` and `u` that start at 0:

        v = rho * v + (1 - rho) * g ** 2
        d = g * sqrt((u + eps) / (v + eps))
        u = rho * u + (1 - rho) * d ** 2
        w = w - lr * d

    Args:
        params: the variables to train, such as `net.parameters()`; or a list of groups, each a dict
            with "params" and any settings of its own.
        lr: the learning rate, a factor on each step.
        rho: the decay rate of the running means, from 0 to 1.
        eps: added to both means. It sets the size of the first steps.
        weight_decay: adds `weight_decay * w` to the gradient.
        maximize: steps along the gradients, not against them.
        l1_decay: adds `l1_decay * sign(w)` to the gradient.
        project: a function applied to each parameter after its update, such as `MaxNorm(3)`.
        clip_value: limits the size of each element of the gradients.
        clip_norm: limits the L2 norm of all gradients together.
        accumulate: with n, every n-th `step` updates, by the mean of the n gradients.
        loss_scaling: whether `backward` scales the loss; None does so where float16 is used.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        l1_decay: float = 0.0,
        project: Projection | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        loss_scaling: bool | None = None,
    ) -> None:
        settings = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params,
            settings,
            maximize=maximize,
            l1_decay=l1_decay,
            project=project,
            clip_value=clip_value,
            clip_norm=clip_norm,
            accumulate=accumulate,
            loss_scaling=loss_scaling,
        )

    def _init_group(self, group: ParamGroup) -> None:
        group.allocate_moments("square_avg", "acc_delta")

    def _rule(self, group: ParamGroup) -> Rule:
        return Rule(cw.updates.adadelta, settings=("rho", "eps"))
