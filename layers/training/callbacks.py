"""Callbacks of `fit`: their base class, early stopping, and keeping the best weights."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import cudnnwrap as cw
from layers.nn.layer import Layer
from layers.state import Stateful
from layers.trainers.ema import EMA
from layers.training import checkpoints
from layers.training.best_weights import BestWeights
from layers.training.history import History

Mode = Literal["min", "max"]
_MODES: dict[str, Mode] = {"loss": "min", "validation_loss": "min", "accuracy": "max"}


@dataclass
class Run:
    """What `fit` tells a `Callback` before it loads its checkpoint.

    Attributes:
        net: the network.
        ema: `fit`'s argument.
        names: the history's columns that this run may fill.
        checkpoint: `fit`'s argument.
        resume: `fit`'s argument.
        is_leader: whether this is rank 0, which alone should write files.
        saved: a callback adds here any layers that the checkpoint must hold for it.
        monitored: the columns on which something depends.
    """

    net: Layer
    ema: EMA | None
    names: list[str]
    checkpoint: str | os.PathLike[str] | None
    resume: bool | None
    is_leader: bool
    saved: list[Stateful] = field(default_factory=list)
    monitored: set[str] = field(default_factory=set)

    def validated_weights(self) -> AbstractContextManager[object]:
        """A block in which the network has the weights that validation measures: any EMA's."""
        return self.ema.applied() if self.ema else nullcontext()

    def require_column(self, name: str) -> None:
        """Raise unless this run measures a figure, and note that something depends on it.

        Args:
            name: a column of the history.
        """
        if name not in self.names:
            raise cw.ArgumentError(
                f"there is no {name!r} to monitor: this run measures {', '.join(self.names)}; "
                "all but loss need validation="
            )
        self.monitored.add(name)

    def require_replaceable(self, path: Path) -> None:
        """Raise unless a callback may write a file, by the rule for the checkpoint.

        Args:
            path: the file.
        """
        if self.checkpoint and path.resolve() == Path(self.checkpoint).expanduser().resolve():
            raise cw.ArgumentError(f"{path} is the checkpoint; give the callback a file of its own")
        goes_on = self.resume and self.checkpoint and Path(self.checkpoint).expanduser().exists()
        if path.exists() and self.resume is not False and not goes_on:
            raise checkpoints.CheckpointError(
                f"{path} exists, and this is no resumed run; choose another name, or pass "
                "resume=False to replace it"
            )
        checkpoints.require_writable(path, None)


class Callback:
    """The base of callbacks that need more than a function of the history does.

    On several ranks, each rank calls its own.
    """

    def during(self, run: Run) -> AbstractContextManager[object]:
        """Return a context manager that `fit` holds open from its start to its end.

        Args:
            run: the network, and what else a callback may need to know.
        """
        return nullcontext()

    def __call__(self, history: History) -> object:
        """Act after an epoch, before its checkpoint is written. Returning True ends the run.

        Args:
            history: that of all epochs so far.
        """

    def is_done(self, history: History) -> bool:
        """Tell whether the run should end. `fit` asks before each epoch, so also on resuming.

        Args:
            history: that of all epochs so far.
        """
        return False


class _Monitoring(Callback):
    """Follows one column of the history. The history is all its state, so it resumes with that."""

    def __init__(self, monitor: str, mode: Mode | None) -> None:
        if mode is None and monitor not in _MODES:
            raise cw.ArgumentError(
                f'say whether {monitor!r} is better low or high, with mode="min" or mode="max"; '
                f"only {', '.join(_MODES)} need none"
            )
        if mode not in (None, "min", "max"):
            raise cw.ArgumentError(f'mode must be "min" or "max"; got {mode!r}')
        self.monitor, self.mode = monitor, mode or _MODES[monitor]

    def _epochs_since_best(self, history: History, min_delta: float = 0.0) -> int:
        """How many epochs have followed the best one. NaN is never the best."""
        best, since = math.inf, 0
        for value in monitored(history, self.monitor) if history.loss else ():
            value = value if self.mode == "min" else -value
            best, since = (value, 0) if value < best - min_delta else (best, since + 1)
        return since


def monitored(history: History, name: str) -> list[float]:
    """A column of the history, which must have been measured by now."""
    if name not in (columns := history.columns()):
        raise cw.ArgumentError(
            f"there is no {name!r} to monitor, since the outputs are no scores of classes; "
            "give a metric of that name"
        )
    return columns[name]


class EarlyStopping(_Monitoring):
    """A callback that ends the run once a figure has stopped improving.

    A run that it has ended trains no further when resumed. Add `KeepBest` to go back to the best
    epoch's weights.

    Args:
        patience: the epochs in a row without an improvement that end the run.
        monitor: "validation_loss", "accuracy", "loss", or the name of a metric.
        min_delta: an improvement counts only if it is larger than this.
        mode: "min" or "max", whichever is better. A metric needs it.

    Example:
        >>> history = layers.History(loss=[0.5, 0.4, 0.3], validation_loss=[0.6, 0.7, 0.8])
        >>> layers.EarlyStopping(patience=2).is_done(history)
        True
    """

    def __init__(
        self,
        patience: int = 5,
        *,
        monitor: str = "validation_loss",
        min_delta: float = 0.0,
        mode: Mode | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        self.patience = cw.arguments.integer(patience, "patience", least=1)
        self.min_delta = cw.arguments.number(min_delta, "min_delta", 0, math.inf)

    def during(self, run: Run) -> AbstractContextManager[object]:
        run.require_column(self.monitor)
        return nullcontext()

    def is_done(self, history: History) -> bool:
        return self.monitor in history.columns() and self(history)  # resumed epochs may lack it

    def __call__(self, history: History) -> bool:
        return self._epochs_since_best(history, self.min_delta) >= self.patience


class KeepBest(_Monitoring):
    """A callback that keeps the network's state at its best epoch, and goes back to it at the end.

    It holds a copy on the device, which `layers.load(checkpoint, net, best=True)` reads. With an
    EMA, it keeps the averaged weights, which are those that validation measured.

    Args:
        path: a checkpoint file that also gets the network alone, at each best epoch.
        monitor, mode: as in `EarlyStopping`.
        restore: whether the network has the best state when `fit` returns.

    Example:
        >>> net, data = layers.Linear(1, 1), layers.data.Arrays([[1.0]], [[2.0]])
        >>> trainer = layers.SGD(net.parameters(), lr=2.0)  # so high that each epoch is worse
        >>> history = layers.fit(net, trainer, data, 3, validation=data, loss=cw.mse_loss,
        ...                      callbacks=[layers.KeepBest()], progress=False)
        >>> layers.evaluate(net, data, loss=cw.mse_loss)["loss"] == history.validation_loss[0]
        True
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        monitor: str = "validation_loss",
        mode: Mode | None = None,
        restore: bool = True,
    ) -> None:
        super().__init__(monitor, mode)
        self.path = None if path is None else Path(path).expanduser()
        self.restore = cw.arguments.flag(restore, "restore")
        self._active: tuple[Run, BestWeights] | None = None

    @contextmanager
    def during(self, run: Run) -> Iterator[None]:
        run.require_column(self.monitor)
        if self.path and run.is_leader:
            run.require_replaceable(self.path)
            if self.path.exists() and "best_epoch" not in checkpoints.load(self.path):
                raise cw.ArgumentError(f"{self.path} is no file of KeepBest's, so it is kept")
        best = BestWeights(run.net)
        run.saved.append(best)
        self._active = run, best
        try:
            yield
        finally:
            self._active = None
        if not int(best.epoch):
            logging.getLogger("layers").warning("KeepBest has no epoch with a %s", self.monitor)
        elif self.restore:
            best.copy_to_network()

    def __call__(self, history: History) -> None:
        if self._active is None:
            raise cw.StateError("KeepBest works only among the callbacks of fit")
        if self._epochs_since_best(history):
            return
        run, best = self._active
        with run.validated_weights():
            best.copy_from_network(len(history.loss))
            if self.path and run.is_leader:
                extra = {"best_epoch": len(history.loss), "history": history.columns()}
                checkpoints.save(self.path, run.net, extra=extra)
