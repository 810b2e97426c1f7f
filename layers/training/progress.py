"""How far a training run has come, and its progress bar."""

import math
import time
from dataclasses import dataclass

from tqdm import tqdm

import cudnnwrap as cw
from layers.trainers.settings import state
from layers.trainers.trainer import Trainer
from layers.training.process_group import ProcessGroup

_SECONDS_BETWEEN_READS = 0.25
"""Reading the loss waits for the device, so it is not done at every step."""
_OVERFLOWS_TO_DIVERGE = 10


class DivergedError(cw.Error, ArithmeticError):
    """The loss is no longer finite."""


@dataclass
class Epoch:
    """An epoch under way, as a checkpoint holds it."""

    shuffle_seed: list[int]
    batches: int = 0
    samples: int = 0
    total_loss: float = 0.0
    seconds: float = 0.0
    left_out: int = 0
    """How many of the samples are not in `total_loss`."""


class Losses:
    """This rank's part of an epoch's sum of losses, on the device.

    A step that loss scaling skips may have overflowed in its forward pass, so its loss is left
    out if that is not finite. Too many in a row are no accident, and then count.
    """

    def __init__(self, trainer: Trainer, batches: int) -> None:
        handler, self._skipped = trainer.learning_rate.handler, trainer.loss_scale.skipped
        self.total, self.left_out, self._in_a_row = (state(handler, 0) for _ in range(3))
        self._too_many = min(_OVERFLOWS_TO_DIVERGE, batches)

    def start(self, epoch: Epoch | None) -> None:
        """From the sums of `epoch`, or from 0."""
        self.total.assign(epoch.total_loss if epoch else 0)
        self.left_out.assign(epoch.left_out if epoch else 0)

    def add(self, loss: cw.Tensor, samples: int, skipped_before: cw.Tensor | None) -> None:
        """`skipped_before` is the trainer's count before this step, if it scaled the loss."""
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
    """Keeps `epoch` up to date and shows it. It raises once the loss is not finite."""

    def __init__(
        self,
        title: str,
        epoch: Epoch,
        samples: int,
        losses: Losses,
        shown: bool,
        process_group: ProcessGroup,
    ) -> None:
        self._bar = tqdm(
            desc=title,
            total=samples,
            initial=epoch.samples,
            disable=not (shown and process_group.leads),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
        )
        self._title, self._epoch, self._losses, self._status = title, epoch, losses, ""
        self._process_group, self._last_read = process_group, time.perf_counter()

    def advance(self, samples: int) -> None:
        self._epoch.batches += 1
        self._epoch.samples += samples
        if self._process_group.any(time.perf_counter() - self._last_read > _SECONDS_BETWEEN_READS):
            self.read_loss()

    def read_loss(self) -> float:
        epoch = self._epoch
        own = float(self._losses.total), int(self._losses.left_out)
        before, self._last_read = self._last_read, time.perf_counter()
        totals, left_out, seconds = zip(
            *self._process_group.gather((*own, self._last_read - before))
        )
        epoch.total_loss, epoch.left_out = sum(totals), sum(left_out)
        epoch.seconds += seconds[0]
        if not math.isfinite(mean := epoch.total_loss / max(epoch.samples - epoch.left_out, 1)):
            raise DivergedError(
                f"the loss became {mean} within {epoch.samples} samples of {self._title}; "
                "lower the learning rate, or look for NaN in the data"
            )
        self._status = f"loss {mean:.4f}, {epoch.samples / epoch.seconds:,.0f} images/s"
        self._bar.n = epoch.samples
        self._bar.set_postfix_str(self._status)
        return mean

    def note(self, text: str) -> None:
        self._bar.set_postfix_str(f"{self._status}, {text}", refresh=False)

    def close(self) -> None:
        self._bar.close()
