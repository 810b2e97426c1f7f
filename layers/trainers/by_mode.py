"""Trainers by `TrainMode`."""

from collections.abc import Iterable
from typing import Any

import cudnnwrap as cw
from layers.trainers.adam import Adam
from layers.trainers.trainer import Trainer

_TRAINERS = {cw.TrainMode.ADAM: Adam}


def trainer(mode: cw.TrainMode, params: Iterable[cw.Variable], **options: Any) -> Trainer:
    """The trainer of `mode`, made with `options`."""
    return _TRAINERS[cw.TrainMode.require(mode, "mode")](params, **options)
