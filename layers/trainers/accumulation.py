"""Gradient accumulation. The device counts the batches, so one plan serves them all."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.trainers.limits import Gradients
from layers.trainers.settings import state_like, state_variable

UpdateMask = Mapping[cw.Variable, cw.Tensor]
"""For each parameter, a boolean on the device: whether to update it."""


class Accumulator:
    """Sums each parameter's gradients over `batches` steps."""

    def __init__(self, parameters: tuple[cw.Variable, ...], batches: int) -> None:
        self.parameters, self.batches, handler = parameters, batches, parameters[0].handler
        self._count = state_variable(handler, 0, cw.DataType.INT64)
        self._sums = tuple(map(state_like, parameters))
        self._begun = state_variable(handler, np.zeros(len(parameters), bool), cw.DataType.BOOL)
        """Which sums belong to the next update. The rest count as zero, so none needs clearing."""

    def variables(self) -> dict[str, cw.Variable]:
        sums = {f"{position}.accumulated": x for position, x in enumerate(self._sums)}
        return {"accumulation.count": self._count, "accumulation.begun": self._begun, **sums}

    def add(
        self, gradients: Gradients, finite: cw.Tensor | None, present: UpdateMask
    ) -> tuple[Gradients, UpdateMask]:
        """Adds one batch's gradients. Returns the means so far, and which of them to apply now.

        The batch is ignored if `finite` is false. A gradient for which `present` is false is zero,
        and counts as absent.
        """
        has_gradient: Any = np.array([x in gradients for x in self.parameters])
        if present:
            always = cw.ones_like(next(iter(present.values())))
            has_gradient = (
                cw.stack([present.get(x, always) for x in self.parameters]) & has_gradient
            )
        begun = self._begun | (has_gradient if finite is None else finite & has_gradient)
        count = self._count + (1 if finite is None else finite)
        due = count >= self.batches
        means, mask = {}, {}
        for position, (parameter, total) in enumerate(zip(self.parameters, self._sums)):
            if not parameter.requires_grad:
                continue
            so_far = cw.where(self._begun[position], total, 0)
            if parameter in gradients:
                gradient = gradients[parameter]
                so_far += gradient if finite is None else cw.where(finite, gradient, 0)
                total.assign(so_far)
            means[parameter] = so_far / cw.maximum(count, 1)
            mask[parameter] = due & begun[position]
        self._begun.assign(begun & ~due)
        self._count.assign(cw.where(due, 0, count))
        return means, mask
