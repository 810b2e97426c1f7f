"""How far a training run has come, and its progress bar."""

import math
import time
from dataclasses import dataclass

from tqdm import tqdm

import cudnnwrap as cw
from layers.trainers.settings import state_variable
from layers.trainers.trainer import Trainer
from layers.training.process_group import ProcessGroup

_SECONDS_BETWEEN_READS = 0.25
"""Reading the loss waits for the device, so it is not done at every step."""
_OVERFLOWS_TO_DIVERGE = 10
"""After this many skipped steps in a row with a loss that is not finite, the run has diverged."""


class DivergedError(cw.Error, ArithmeticError):
    """`fit` has stopped because the loss or a weight is no longer finite.

    The checkpoint of the last good epoch stays as it is.
    """


@dataclass
class EpochProgress:
    """How far an unfinished epoch has come. Checkpoints store these fields by name."""

    shuffle_seed: list[int]
    batches: int = 0
    samples: int = 0
    total_loss: float = 0.0
    seconds: float = 0.0
    left_out: int = 0
    """How many of the samples are not in `total_loss`."""


class LossSum:
    """This rank's part of an epoch's sum of losses. It stays on the device, so no step waits.

    A step that loss scaling skips may have overflowed in its forward pass, so its loss is left
    out if that is not finite. Too many in a row mean divergence, and then enter the sum.
    """

    def __init__(self, trainer: Trainer, batches: int) -> None:
        handler, self._skipped = trainer.learning_rate.handler, trainer.loss_scale.skipped
        self.total, self.left_out, self._in_a_row = (state_variable(handler, 0) for _ in range(3))
        self._too_many = min(_OVERFLOWS_TO_DIVERGE, batches)

    def start(self, epoch: EpochProgress | None) -> None:
        """Start from the sums of a resumed `epoch`, or from 0."""
        self.total.assign(epoch.total_loss if epoch else 0)
        self.left_out.assign(epoch.left_out if epoch else 0)

    def add(self, loss: cw.Tensor, samples: int, skipped_before: cw.Tensor | None) -> None:
        """Add one step's mean loss, weighted by this rank's number of `samples`.

        `skipped_before` is the trainer's count of skipped steps before this one, or None if it
        does not scale the loss.
        """
        loss = loss.detach().reshape(()).astype(self.total.dtype)
        if skipped_before is not None:
            overflowed = (self._skipped > skipped_before) & ~cw.isfinite(loss)
            self._in_a_row.assign(cw.where(overflowed, self._in_a_row + 1, 0))
            is_left_out = overflowed & (self._in_a_row < self._too_many)
            self.left_out.assign(self.left_out + cw.where(is_left_out, samples, 0))
            loss = cw.where(is_left_out, 0, loss)
        if samples:
            self.total.assign(self.total + loss * samples)


class Progress:
    """Keeps `epoch` up to date and shows it as a bar. It raises once the loss is not finite."""

    def __init__(
        self,
        title: str,
        epoch: EpochProgress,
        samples: int,
        loss_sum: LossSum,
        shown: bool,
        ranks: ProcessGroup,
    ) -> None:
        self._bar = tqdm(
            desc=title,
            total=samples,
            initial=epoch.samples,
            disable=not (shown and ranks.is_leader),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
        )
        self._title, self._epoch, self._loss_sum, self._status = title, epoch, loss_sum, ""
        self._ranks, self._last_read = ranks, time.perf_counter()

    def advance(self, samples: int) -> None:
        """Count one batch of `samples`, and read the loss if that has not been done for a while."""
        self._epoch.batches += 1
        self._epoch.samples += samples
        if self._ranks.any(time.perf_counter() - self._last_read > _SECONDS_BETWEEN_READS):
            self.read_loss()

    def read_loss(self) -> float:
        """Wait for the device, update the bar, and return the epoch's mean loss over all ranks."""
        epoch = self._epoch
        own = float(self._loss_sum.total), int(self._loss_sum.left_out)
        before, self._last_read = self._last_read, time.perf_counter()
        totals, left_out, seconds = zip(*self._ranks.all_gather((*own, self._last_read - before)))
        epoch.total_loss, epoch.left_out = sum(totals), sum(left_out)
        epoch.seconds += seconds[0]
        mean = epoch.total_loss / max(epoch.samples - epoch.left_out, 1)
        if not math.isfinite(mean):
            raise DivergedError(
                f"the loss became {mean} within {epoch.samples} samples of {self._title}; "
                "lower the learning rate, or look for NaN in the data"
            )
        self._status = f"loss {mean:.4f}, {epoch.samples / epoch.seconds:,.0f} images/s"
        self._bar.n = epoch.samples
        self._bar.set_postfix_str(self._status)
        return mean

    def note(self, text: str) -> None:
        """Append `text` to the bar's status."""
        self._bar.set_postfix_str(f"{self._status}, {text}", refresh=False)

    def close(self) -> None:
        self._bar.close()
