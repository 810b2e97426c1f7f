"""How far a training run has come, and its progress bar."""

import math
import time
from dataclasses import dataclass

from tqdm import tqdm

import cudnnwrap as cw
from layers.team import Team

_SECONDS_BETWEEN_READS = 0.25
"""Reading the loss waits for the device, so it is not done at every step."""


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


class Progress:
    """Keeps `epoch` up to date and shows it. It raises once the loss is not finite.

    `total` is this rank's part of the sum of the losses.
    """

    def __init__(
        self, title: str, epoch: Epoch, samples: int, total: cw.Variable, shown: bool, team: Team
    ) -> None:
        self._bar = tqdm(
            desc=title,
            total=samples,
            initial=epoch.samples,
            disable=not (shown and team.leads),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
        )
        self._title, self._epoch, self._total, self._status = title, epoch, total, ""
        self._team, self._last_read = team, time.perf_counter()

    def advance(self, samples: int) -> None:
        self._epoch.batches += 1
        self._epoch.samples += samples
        if self._team.any(time.perf_counter() - self._last_read > _SECONDS_BETWEEN_READS):
            self.read_loss()

    def read_loss(self) -> float:
        epoch = self._epoch
        total, before, self._last_read = float(self._total), self._last_read, time.perf_counter()
        totals, seconds = zip(*self._team.gather((total, self._last_read - before)))
        epoch.total_loss, epoch.seconds = sum(totals), epoch.seconds + seconds[0]
        if not math.isfinite(mean := epoch.total_loss / epoch.samples):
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
