"""One training step of `fit`, which changes nothing if it would make a weight not finite."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import Data, trees
from layers.data.stored import Finish
from layers.nn.layer import Layer
from layers.trainers.ema import EMA
from layers.trainers.limits import Gradients
from layers.trainers.schedule import Schedule
from layers.trainers.settings import state_variable
from layers.trainers.trainer import BeforeUpdate, Trainer
from layers.training.feeding import jit_if
from layers.training.metrics import Metric
from layers.training.parallel import DataParallel, forward_on_share, joined_rows
from layers.training.progress import EpochProgress

_OVERFLOWS_TO_DIVERGE = 10
"""After this many skipped steps in a row with a loss that is not finite, the run has diverged."""


class TrainingStep:
    """The function that trains on one batch, and this rank's sums over an epoch.

    The sums stay on the device, and the checks are made there, so that no step waits.
    """

    def __init__(
        self,
        net: Layer,
        trainer: Trainer,
        loss: Metric,
        schedule: Schedule | None,
        ema: EMA | None,
        *,
        data: Data,
        batch_size: int,
        sync_batch_norm: bool,
        jit: bool,
    ) -> None:
        self.net, self.trainer, self.loss = net, trainer, loss
        self.schedule, self.ema = schedule, ema
        self._world = trainer.world if isinstance(trainer, DataParallel) else None
        self._sync_batch_norm, self._has_all_targets = sync_batch_norm, data.has_all_targets
        # Unsynchronised batch norm needs two samples, so a small last batch goes to fewer ranks.
        self._least_share = 2 if self._world and batch_size >= 2 * self._world.size else 1
        trained = set(trainer.parameters)
        self._untrained = tuple(x for x in net.variables().values() if x not in trained)
        # A jitted step that fails its check writes nothing. A plain one must undo what it wrote.
        self._undone_on_failure = () if jit else _written_before_update(net, trainer)
        self.run, self.is_jitted, self.finish = jit_if(jit, self.learn), jit, Finish()
        self._too_many_overflows = min(
            _OVERFLOWS_TO_DIVERGE, data.batch_count(batch_size) or math.inf
        )
        handler = trainer.learning_rate.handler
        self._total_loss, self._left_out, self._overflows_in_a_row, self._batches = (
            state_variable(handler, 0) for _ in range(4)
        )

    def finish_with(self, finish: Finish) -> None:
        """Take batches that are yet to be finished in this way."""
        if finish != self.finish:  # jit would trace again for an equal one
            self.finish = finish

    def share(self, count: int) -> slice:
        """The samples of a batch that this rank takes."""
        return self._world.share(count, self._least_share) if self._world else slice(0, count)

    def start_epoch(self, epoch: EpochProgress, is_leader: bool) -> None:
        """Set the sums. Those of a resumed epoch count once, so only the leader takes them."""
        self._total_loss.assign(epoch.total_loss if is_leader else 0)
        self._left_out.assign(epoch.left_out if is_leader else 0)
        self._batches.assign(epoch.batches)

    def read_sums(self) -> tuple[float, int]:
        """The sum of the samples' losses, and how many samples it leaves out."""
        return float(self._total_loss), int(self._left_out)

    def batches_done(self) -> int:
        """How many of the epoch's batches have passed their checks."""
        return int(self._batches)

    def learn(self, inputs: trees.Tree, targets: trees.Tree) -> None:
        """Train on this rank's share of the inputs, and the targets of the whole batch."""
        inputs, targets = self.finish.inputs(inputs), self.finish.targets(targets)
        trainer, samples = self.trainer, trees.length(inputs)
        # A step that loss scaling skips must also undo what its forward pass wrote to buffers.
        earlier = cw.undo.values(self._untrained) if trainer.scales_loss else []
        before = {x: x.detach() for x in self._undone_on_failure}
        loss = self.loss(*self._outputs_and_targets(inputs, targets))
        if not isinstance(loss, cw.Tensor):
            raise cw.ArgumentTypeError(f"loss must return a tensor; got {type(loss).__name__}")
        trainer.backward(cw.undo.note(loss, earlier))
        may_not_update = trainer.scales_loss or trainer.accumulate > 1
        updates_before = _updates(trainer) if self.ema and may_not_update else None
        check = partial(self._check_and_count, loss.detach().reshape(()), samples, before)
        _checked_step(trainer, check, samples)
        if self.schedule is not None and self.schedule.runs_on_device:
            self.schedule.step()
        if self.ema is not None:
            self.ema.update(None if updates_before is None else _updates(trainer) > updates_before)

    def _outputs_and_targets(self, inputs: trees.Tree, targets: trees.Tree) -> tuple[Any, Any]:
        if (world := self._world) is None:
            return trees.call_on(self.net, inputs), targets
        count = trees.length(targets)
        own = self.share(count)
        if not self._has_all_targets:
            targets = trees.mapped(lambda y: joined_rows(y[own], own, count, world), targets)
        outputs = forward_on_share(self.net, inputs, own, count, world, self._sync_batch_norm)
        return outputs, targets

    def _check_and_count(
        self,
        loss: cw.Tensor,
        samples: int,
        before: Mapping[cw.Variable, cw.Tensor],
        gradients: Gradients,
        is_taken: cw.Tensor | None,
    ) -> None:
        loss = loss.astype(self._total_loss.dtype)
        is_sound = _updates_are_finite(self.trainer, gradients)
        if is_taken is not None:
            # A skipped step may have overflowed in its forward pass, which a few in a row may do.
            overflowed = ~is_taken & ~cw.isfinite(loss)
            in_a_row = cw.where(overflowed, self._overflows_in_a_row + 1, 0)
            is_left_out = overflowed & (in_a_row < self._too_many_overflows)
            self._overflows_in_a_row.assign(in_a_row)
            self._left_out.assign(self._left_out + cw.where(is_left_out, samples, 0))
            loss = cw.where(is_left_out, 0, loss)
            is_sound = cw.where(is_taken, is_sound, ~self.trainer.loss_scale._is_least())
        loss = cw.where(is_sound, loss, math.nan)
        for variable, value in before.items():
            variable.assign(cw.where(cw.isfinite(loss), variable, value))
        self._total_loss.assign(self._total_loss + cw.require_finite(loss) * samples)
        self._batches.assign(self._batches + 1)


def _written_before_update(net: Layer, trainer: Trainer) -> tuple[cw.Variable, ...]:
    """The buffers, the count of random draws, and the sums of accumulated gradients."""
    buffers = set(net.variables().values()) - set(net.parameters())
    sums = trainer._accumulator.variables().values() if trainer._accumulator else ()
    return *buffers, *sums, cw.random_state(trainer.learning_rate.handler)["counter"]


def _checked_step(trainer: Trainer, check: BeforeUpdate, samples: int) -> None:
    """The trainer's step, which calls `check` before it changes any weight."""
    trainer._before_update = check
    try:
        if isinstance(trainer, DataParallel):
            trainer.step(weight=samples)
        elif any(x.grad is not None and x.requires_grad for x in trainer.parameters):
            trainer.step()
        else:  # a step without gradients does not call it
            check({}, None)
            trainer.step()
    finally:
        trainer._before_update = None


def _updates_are_finite(trainer: Trainer, gradients: Gradients) -> Any:
    """Whether each gradient, times its learning rate, fits the type of its parameter."""
    result: Any = np.True_
    for group in trainer.param_groups:
        largest: dict[cw.DataType, cw.Tensor] = {}
        for x in group.parameters:
            if x in gradients and x.size:
                own = abs(gradients[x]).max()
                largest[x.dtype] = cw.maximum(largest[x.dtype], own) if x.dtype in largest else own
        for dtype, value in largest.items():
            result = (value * group.learning_rate <= cw.finfo(dtype).max) & result
    return result


def _updates(trainer: Trainer) -> cw.Tensor:
    """A number that rises at each step that changes the weights."""
    return cw.stack([group.steps.sum() for group in trainer.param_groups]).sum()
