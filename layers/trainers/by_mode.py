"""Trainers by `TrainMode`."""

from collections.abc import Iterable
from typing import Any

import cudnnwrap as cw
from layers.trainers.adam import Adam
from layers.trainers.trainer import Trainer

_TRAINERS = {cw.TrainMode.ADAM: Adam}


def trainer(mode: cw.TrainMode, params: Iterable[cw.Variable], **options: Any) -> Trainer:
    """The trainer of `mode`, made with `options`."""
    if cw.TrainMode.require(mode, "mode") not in _TRAINERS:
        raise cw.ArgumentError(f"there is no trainer for {mode!r}; h.kernels.update has its rule")
    return _TRAINERS[mode](params, **options)
