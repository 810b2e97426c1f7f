"""Stochastic gradient descent, with momentum (Sutskever and others, 2013)."""

from collections.abc import Mapping
from typing import Any

import cudnnwrap as cw
from layers.trainers.group import Parameters, ParamGroup
from layers.trainers.settings import Projection
from layers.trainers.trainer import Trainer
from layers.trainers.update import Rule


class SGD(Trainer):
    """Stochastic gradient descent, with optional momentum, as PyTorch's.

    For a weight `w` with gradient `g`, and a velocity `v` that starts at 0:

        v = momentum * v + (1 - dampening) * g
        w = w - lr * v
        w = w - lr * (g + momentum * v)    # instead, with nesterov

    Args:
        params: the variables to train, such as `net.parameters()`; or a list of groups, each a dict
            with "params" and any settings of its own.
        lr: the learning rate.
        momentum: the share of the velocity that is kept, from 0 to 1. With 0 the rule is
            `w = w - lr * g`.
        dampening: the share of each gradient that is left out of the velocity, from 0 to 1. The
            first gradient enters whole.
        weight_decay: adds `weight_decay * w` to the gradient.
        nesterov: whether to use Nesterov's momentum, which needs a `momentum` and no `dampening`.
        maximize: steps along the gradients, not against them.
        l1_decay: adds `l1_decay * sign(w)` to the gradient.
        project: a function applied to each parameter after its update, such as `MaxNorm(3)`.
        clip_value: limits the size of each element of the gradients.
        clip_norm: limits the L2 norm of all gradients together.
        accumulate: with n, every n-th `step` updates, by the mean of the n gradients.
        loss_scaling: whether `backward` scales the loss; None does so where float16 is used.

    Example:
        >>> w = cw.Variable(1.0)
        >>> trainer = layers.SGD([w], lr=0.25)
        >>> trainer.backward(w * w)
        >>> trainer.step()
        >>> round(w.item(), 4)
        0.5
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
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
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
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
        if group["nesterov"] and (group["dampening"] or not group["momentum"]):
            raise cw.ArgumentError("nesterov needs a momentum, and no dampening")
        if group["momentum"]:
            group.momentum_variable()

    def _rule(self, group: ParamGroup) -> Rule:
        if not group.moment_names:
            return Rule(cw.updates.sgd)
        return Rule(cw.updates.momentum_sgd, _momentum_rates, ("dampening", "nesterov"))


def _momentum_rates(steps: Any, settings: Mapping[str, Any]) -> tuple[Any, ...]:
    return settings["lr"], settings["momentum"], steps
