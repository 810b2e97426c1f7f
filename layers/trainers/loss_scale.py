"""Dynamic loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Sequence

import cudnnwrap as cw
from layers.trainers.limits import Gradients
from layers.trainers.settings import state, widened

_FIRST = 2.0**15  # the largest power of two that a float16 loss can take as its cotangent
_LEAST, _MOST = 2.0**-14, 2.0**32
_STEPS_TO_GROW = 2000


class LossScale:
    """Halves after gradients that are not finite, and doubles after 2,000 steps without any."""

    def __init__(self, handler: cw.Handler) -> None:
        self.scale = state(handler, _FIRST, cw.DataType.FLOAT32)
        self.skipped = state(handler, 0, cw.DataType.INT64)
        """The number of steps that were skipped."""
        self._good_steps = state(handler, 0, cw.DataType.INT64)

    def variables(self) -> dict[str, cw.Variable]:
        return {
            "loss_scale.scale": self.scale,
            "loss_scale.skipped": self.skipped,
            "loss_scale.good_steps": self._good_steps,
        }

    def is_needed(self, parameters: Sequence[cw.Variable]) -> bool:
        return cw.DataType.FLOAT16 in (cw.autocast_dtype(), *(x.dtype for x in parameters))

    def backward(self, loss: cw.Tensor, parameters: Sequence[cw.Variable]) -> None:
        """Adds true gradients, in float32 at least, so that they mix with any from elsewhere."""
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

    def judge(self, gradients: Gradients, scaled: cw.Tensor | None = None) -> cw.Tensor:
        """Whether all gradients are finite. The scale follows, unless they were not `scaled`."""
        finite: cw.Tensor = cw.stack([cw.isfinite(g).all() for g in gradients.values()]).all()
        finite = finite if scaled is None else finite | ~scaled
        good_steps = cw.where(finite, self._good_steps + (1 if scaled is None else scaled), 0)
        grows = good_steps >= _STEPS_TO_GROW
        factor = cw.where(finite, cw.where(grows, 2.0, 1.0), 0.5)
        self.scale.assign(cw.clip(self.scale * factor, _LEAST, _MOST))
        self._good_steps.assign(cw.where(grows, 0, good_steps))
        self.skipped.assign(self.skipped + ~finite)
        return finite
