"""Stochastic gradient descent, with momentum (Sutskever and others, 2013)."""

from typing import Unpack

import cudnnwrap as cw
from layers.trainers.group import Parameters, ParamGroup
from layers.trainers.settings import Options
from layers.trainers.trainer import Trainer
from layers.trainers.update import Rule


class SGD(Trainer):
    """As PyTorch's: `momentum` gathers gradients, and `lr` then scales their sum."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        settings = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, settings, options)

    def _prepare(self, group: ParamGroup) -> None:
        if group["nesterov"] and (group["dampening"] or not group["momentum"]):
            raise cw.ArgumentError("nesterov needs a momentum, and no dampening")
        if group["momentum"]:
            group.momentum()

    def _rule(self, group: ParamGroup) -> Rule:
        if not group.moment_names:
            return Rule(cw.updates.sgd, (group.learning_rate,))
        rates = group.learning_rate, group.settings["momentum"], group.steps
        return Rule(cw.updates.momentum_sgd, rates, ("dampening", "nesterov"))
