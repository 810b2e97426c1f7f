"""Adagrad (Duchi and others, 2011) and Adadelta (Zeiler, 2012)."""

from typing import Unpack

import cudnnwrap as cw
from layers.trainers.group import Parameters, ParamGroup
from layers.trainers.settings import Options
from layers.trainers.trainer import Trainer
from layers.trainers.update import Rule


class Adagrad(Trainer):
    """Divides each step by the root of the sum of all squared gradients so far."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        settings = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        super().__init__(params, settings, options)

    def _prepare(self, group: ParamGroup) -> None:
        group.keep_moments("sum", start=group["initial_accumulator_value"])

    def _rule(self, group: ParamGroup) -> Rule:
        rate = cw.updates.adagrad_rate(group.steps, group.learning_rate, group["lr_decay"])
        return Rule(cw.updates.adagrad, (rate,), ("eps",))


class Adadelta(Trainer):
    """Scales each gradient by the ratio of the running RMS of steps to that of gradients."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        settings = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings, options)

    def _prepare(self, group: ParamGroup) -> None:
        group.keep_moments("square_avg", "acc_delta")

    def _rule(self, group: ParamGroup) -> Rule:
        return Rule(cw.updates.adadelta, (group.learning_rate,), ("rho", "eps"))
