"""`fit`: the training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

import cudnnwrap as cw
from layers.data import Dataset
from layers.evaluation import accuracy, require_dataset
from layers.layer import Layer
from layers.trainers.schedules import Schedule
from layers.trainers.trainer import Trainer

_SECONDS_BETWEEN_READS = 0.25
"""Reading the loss waits for the device, so it is not done at every step."""


class DivergedError(cw.Error, ArithmeticError):
    """The loss is no longer finite."""


@dataclass
class History:
    """For each epoch: the mean training loss, the validation accuracy, the seconds of training."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)


def fit(
    net: Layer,
    trainer: Trainer,
    train: Dataset,
    epochs: int = 1,
    batch_size: int = 128,
    validation: Dataset | None = None,
    *,
    loss: Callable[[Any, Any], cw.Tensor] = cw.cross_entropy,
    schedule: Schedule | None = None,
    progress: bool = True,
) -> History:
    """Train on shuffled batches, each as one jitted step, after which `schedule` steps too."""
    require_dataset(train, "train")
    require_dataset(validation or train, "validation")
    cw.arguments.integer(epochs, "epochs", least=1)
    train.batch_count(batch_size)
    if not isinstance(trainer, Trainer) or set(trainer.parameters).isdisjoint(net.parameters()):
        raise cw.ArgumentError("fit needs a trainer made from this network's present parameters()")
    handler = trainer.learning_rate.handler
    total = cw.Variable(0, cw.DataType.FLOAT64, requires_grad=False, handler=handler)

    @cw.jit
    def step(images: Any, labels: Any) -> None:
        value = loss(net(images), labels)
        value.backward(inputs=trainer.parameters)
        trainer.step()
        if schedule is not None:
            schedule.step()
        total.assign(total + value * len(labels))

    history = History()
    net.train().zero_grad()
    for epoch in range(1, epochs + 1):
        total.assign(0)
        with _Progress(f"epoch {epoch}/{epochs}", len(train), total, progress) as bar:
            for images, labels in train.batches(batch_size, _shuffler(handler)):
                step(images, labels)
                bar.advance(len(labels))
            history.loss.append(bar.read_loss())
            history.seconds.append(time.perf_counter() - bar.started)
            if validation is not None:
                history.accuracy.append(accuracy(net, validation))
                bar.note(f"accuracy {history.accuracy[-1]:.2%}")
    return history


def _shuffler(handler: cw.Handler) -> np.random.Generator:
    """Seeded by one draw of the handler's random state, which a checkpoint holds."""
    state = cw.random_state(handler)
    generator = np.random.default_rng([int(state["seed"]), int(state["counter"])])
    state["counter"] += 1
    return generator


class _Progress:
    """One epoch's bar, which also stops the training once the loss is not finite."""

    def __init__(self, title: str, samples: int, total: cw.Variable, shown: bool) -> None:
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(desc=title, total=samples, disable=not shown, bar_format=layout)
        self._title, self._total, self._seen, self._status = title, total, 0, ""
        self.started = self._last_read = time.perf_counter()

    def advance(self, samples: int) -> None:
        self._seen += samples
        if time.perf_counter() - self._last_read > _SECONDS_BETWEEN_READS:
            self.read_loss()

    def read_loss(self) -> float:
        mean = float(self._total) / self._seen
        if not math.isfinite(mean):
            raise DivergedError(
                f"the loss became {mean} within {self._seen} samples of {self._title}; "
                "lower the learning rate, or look for NaN in the data"
            )
        self._last_read = time.perf_counter()
        rate = self._seen / (self._last_read - self.started)
        self._status, self._bar.n = f"loss {mean:.4f}, {rate:,.0f} images/s", self._seen
        self._bar.set_postfix_str(self._status)
        return mean

    def note(self, text: str) -> None:
        self._bar.set_postfix_str(f"{self._status}, {text}", refresh=False)

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
