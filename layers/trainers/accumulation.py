"""Gradient accumulation. The device counts the batches, so one plan serves them all."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.trainers.limits import Gradients
from layers.trainers.settings import state, state_like

Wanted = Mapping[cw.Variable, cw.Tensor]
"""For each parameter, a truth value on the device: whether to update it."""


class Accumulator:
    def __init__(self, parameters: tuple[cw.Variable, ...], batches: int) -> None:
        self.parameters, self.batches, handler = parameters, batches, parameters[0].handler
        self._count = state(handler, 0, cw.DataType.INT64)
        self._sums = tuple(map(state_like, parameters))
        self._begun = state(handler, np.zeros(len(parameters), bool), cw.DataType.BOOL)
        """Which sums belong to the coming update. The others are stale, which saves zeroing."""

    def variables(self) -> dict[str, cw.Variable]:
        sums = {f"{position}.accumulated": x for position, x in enumerate(self._sums)}
        return {"accumulation.count": self._count, "accumulation.begun": self._begun, **sums}

    def add(
        self, gradients: Gradients, usable: cw.Tensor | None, exist: Wanted
    ) -> tuple[Gradients, Wanted]:
        """Count a batch, if it is `usable`. Returns the means so far, and whether they are due.

        A gradient that `exist` denies is zero, and counts as absent.
        """
        given: Any = np.array([x in gradients for x in self.parameters])
        if exist:
            always = cw.ones_like(next(iter(exist.values())))
            given = cw.stack([exist.get(x, always) for x in self.parameters]) & given
        begun = self._begun | (given if usable is None else usable & given)
        count = self._count + (1 if usable is None else usable)
        due, means, wanted = count >= self.batches, {}, {}
        for position, (parameter, total) in enumerate(zip(self.parameters, self._sums)):
            if not parameter.requires_grad:
                continue
            so_far = cw.where(self._begun[position], total, 0)
            if parameter in gradients:
                gradient = gradients[parameter]
                so_far += gradient if usable is None else cw.where(usable, gradient, 0)
                total.assign(so_far)
            means[parameter] = so_far / cw.maximum(count, 1)
            wanted[parameter] = due & begun[position]
        self._begun.assign(begun & ~due)
        self._count.assign(cw.where(due, 0, count))
        return means, wanted
