"""Dynamic loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Sequence

import cudnnwrap as cw
from layers.trainers.limits import Gradients
from layers.trainers.settings import state_variable, widened

_INITIAL_SCALE = 2.0**15  # the largest power of two that fits the gradient of a float16 loss
_MIN_SCALE, _MAX_SCALE = 2.0**-14, 2.0**32
_GROWTH_INTERVAL = 2000


class LossScale:
    """A trainer's dynamic loss scale, as PyTorch's `GradScaler`.

    It halves at a step whose gradients are not all finite, and doubles after 2,000 steps without
    one.

    Attributes:
        scale: the factor on the loss, as a variable. It starts at 32,768.
        skipped: the number of steps skipped so far, as a variable.
    """

    def __init__(self, handler: cw.Handler) -> None:
        self.scale = state_variable(handler, _INITIAL_SCALE, cw.DataType.FLOAT32)
        self.skipped = state_variable(handler, 0, cw.DataType.INT64)
        self._good_steps = state_variable(handler, 0, cw.DataType.INT64)

    def _variables(self) -> dict[str, cw.Variable]:
        return {
            "loss_scale.scale": self.scale,
            "loss_scale.skipped": self.skipped,
            "loss_scale.good_steps": self._good_steps,
        }

    def _is_needed(self, parameters: Sequence[cw.Variable]) -> bool:
        """Whether a parameter or the current autocast type is float16."""
        return cw.DataType.FLOAT16 in (cw.autocast_dtype(), *(x.dtype for x in parameters))

    def _is_least(self) -> cw.Tensor:
        """Whether the scale can fall no further, so that skipping more steps would not help."""
        result: cw.Tensor = self.scale <= _MIN_SCALE
        return result

    def _backward(self, loss: cw.Tensor, parameters: Sequence[cw.Variable]) -> None:
        """Adds unscaled gradients, in float32 or wider, so that they mix with any others."""
        slots = [x.gradient for x in parameters]
        earlier = [slot.tensor for slot in slots]
        for slot in slots:
            slot.tensor = None
        try:
            loss.backward(self.scale.reshape(loss.shape), inputs=parameters)
        finally:
            for slot, old in zip(slots, earlier):
                if slot.tensor is None:
                    slot.tensor = old
                else:
                    new = widened(slot.tensor) / self.scale
                    slot.tensor = new if old is None else old + new

    def _check_and_adjust(self, gradients: Gradients, scaled: cw.Tensor | None) -> cw.Tensor:
        """Returns whether all gradients are finite, and adjusts the scale to that.

        If `scaled` is false, the gradients pass unchecked, and the step does not count.
        """
        finite: cw.Tensor = cw.stack([cw.isfinite(g).all() for g in gradients.values()]).all()
        finite = finite if scaled is None else finite | ~scaled
        good_steps = cw.where(finite, self._good_steps + (1 if scaled is None else scaled), 0)
        grows = good_steps >= _GROWTH_INTERVAL
        factor = cw.where(finite, cw.where(grows, 2.0, 1.0), 0.5)
        self.scale.assign(cw.clip(self.scale * factor, _MIN_SCALE, _MAX_SCALE))
        self._good_steps.assign(cw.where(grows, 0, good_steps))
        self.skipped.assign(self.skipped + ~finite)
        return finite
