"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from collections.abc import Mapping
from typing import Any

import cudnnwrap as cw
from layers.trainers.group import Parameters, ParamGroup
from layers.trainers.settings import Projection
from layers.trainers.trainer import Trainer
from layers.trainers.update import Rule


def _rates(steps: Any, settings: Mapping[str, Any]) -> tuple[Any, ...]:
    betas = settings["beta1"], settings["beta2"]
    return *cw.updates.adam_scales(steps, settings["lr"], *betas), *betas


_ADAM = Rule(cw.updates.adam, _rates, ("eps",))
_AMSGRAD = _ADAM._replace(formula=cw.updates.amsgrad)


class Adam(Trainer):
    """Adam (Kingma and Ba, 2015), as PyTorch's: running means of gradients and their squares.

    At step `t` = 1, 2, ... of a weight `w` with gradient `g`, and moments that start at 0:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = w - lr * m / (1 - beta1 ** t) / (sqrt(v / (1 - beta2 ** t)) + eps)

    Args:
        params: the variables to train, such as `net.parameters()`; or a list of groups, each a dict
            with "params" and any settings of its own.
        lr: the learning rate.
        betas: `beta1` and `beta2`, the decay rates of the two moments, each from 0 to below 1.
        eps: added to the denominator, so that it is never zero.
        weight_decay: adds `weight_decay * w` to the gradient. `AdamW` shrinks the weight instead.
        amsgrad: whether to divide by the largest `v` so far (Reddi and others, 2018).
        maximize: steps along the gradients, not against them.
        l1_decay: adds `l1_decay * sign(w)` to the gradient.
        project: a function applied to each parameter after its update, such as `MaxNorm(3)`.
        clip_value: limits the size of each element of the gradients.
        clip_norm: limits the L2 norm of all gradients together.
        accumulate: with n, every n-th `step` updates, by the mean of the n gradients.
        loss_scaling: whether `backward` scales the loss; None does so where float16 is used.

    Example:
        >>> w = cw.Variable(1.0)
        >>> trainer = layers.Adam([w], lr=0.1)
        >>> trainer.backward(w * w)
        >>> trainer.step()
        >>> round(w.item(), 4)
        0.9
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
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
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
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
        names = ["exp_avg", "exp_avg_sq"]
        if group["amsgrad"]:
            names.append("max_exp_avg_sq")
        group.allocate_moments(*names)

    def _rule(self, group: ParamGroup) -> Rule:
        return _AMSGRAD if "max_exp_avg_sq" in group.moment_names else _ADAM


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as PyTorch's.

    At step `t` = 1, 2, ... of a weight `w` with gradient `g`, and moments that start at 0:

        w = w * (1 - lr * weight_decay)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = w - lr * m / (1 - beta1 ** t) / (sqrt(v / (1 - beta2 ** t)) + eps)

    Args:
        params: the variables to train, such as `net.parameters()`; or a list of groups, each a dict
            with "params" and any settings of its own.
        lr: the learning rate.
        betas: `beta1` and `beta2`, the decay rates of the two moments, each from 0 to below 1.
        eps: added to the denominator, so that it is never zero.
        weight_decay: shrinks the weight, as above, and does not enter the moments.
        amsgrad: whether to divide by the largest `v` so far (Reddi and others, 2018).
        maximize: steps along the gradients, not against them.
        l1_decay: adds `l1_decay * sign(w)` to the gradient.
        project: a function applied to each parameter after its update, such as `MaxNorm(3)`.
        clip_value: limits the size of each element of the gradients.
        clip_norm: limits the L2 norm of all gradients together.
        accumulate: with n, every n-th `step` updates, by the mean of the n gradients.
        loss_scaling: whether `backward` scales the loss; None does so where float16 is used.

    Example:
        >>> w = cw.Variable(1.0)
        >>> trainer = layers.AdamW([w], lr=0.1, weight_decay=0.5)
        >>> trainer.backward(w * w)
        >>> trainer.step()
        >>> round(w.item(), 4)
        0.85
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        l1_decay: float = 0.0,
        project: Projection | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        loss_scaling: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            l1_decay=l1_decay,
            project=project,
            clip_value=clip_value,
            clip_norm=clip_norm,
            accumulate=accumulate,
            loss_scaling=loss_scaling,
        )

    def _rule(self, group: ParamGroup) -> Rule:
        return super()._rule(group)._replace(decoupled=True)
