"""Trainers by `TrainMode`."""

from collections.abc import Callable
from typing import Any

import cudnnwrap as cw
from layers.trainers.adagrad import Adadelta, Adagrad
from layers.trainers.adam import Adam, AdamW
from layers.trainers.group import Parameters
from layers.trainers.sgd import SGD
from layers.trainers.trainer import Trainer

_TRAINERS: dict[cw.TrainMode, Callable[..., Trainer]] = {
    cw.TrainMode.SGD: SGD,
    cw.TrainMode.ADAM: Adam,
    cw.TrainMode.ADAMW: AdamW,
    cw.TrainMode.ADAGRAD: Adagrad,
    cw.TrainMode.ADADELTA: Adadelta,
}


def trainer(mode: cw.TrainMode, params: Parameters, **options: Any) -> Trainer:
    """The trainer of `mode`, made with `options`."""
    return _TRAINERS[cw.TrainMode.require(mode, "mode")](params, **options)
