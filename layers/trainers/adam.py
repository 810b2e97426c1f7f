"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from typing import Unpack

import cudnnwrap as cw
from layers.trainers.group import Parameters, ParamGroup
from layers.trainers.settings import Options
from layers.trainers.trainer import Trainer
from layers.trainers.update import Rule


class Adam(Trainer):
    """Kingma and Ba, 2015. `weight_decay` is added to the gradients; `AdamW` keeps it apart."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        settings = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        super().__init__(params, settings, options)

    def _prepare(self, group: ParamGroup) -> None:
        group.keep_moments("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"])

    def _rule(self, group: ParamGroup) -> Rule:
        betas = group.settings["beta1"], group.settings["beta2"]
        scales = cw.updates.adam_scales(group.steps, group.learning_rate, *betas)
        formula = cw.updates.amsgrad if "max_exp_avg_sq" in group.moment_names else cw.updates.adam
        return Rule(formula, (*scales, *betas), ("eps",))


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights, rather than adding to their gradients."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def _rule(self, group: ParamGroup) -> Rule:
        return super()._rule(group)._replace(decoupled=True)
