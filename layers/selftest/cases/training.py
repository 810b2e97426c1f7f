"""Whole training steps, captured and replayed, against plain steps on NumPy.

Where a value is within rounding of ReLU's kink, or two in a pooling window tie, a sound device may
send the gradient another way. So the network that has those has a tight tolerance only in
float64, and a smooth one is checked closely in the other types.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import cudnnwrap as cw
import layers
from cudnnwrap import DataType
from layers.selftest.case import DETERMINISTIC, TF32, Case, Trial
from layers.state import Array

BATCH = 16, 1, 12, 12
Network = tuple[layers.Layer, layers.Trainer]


def cnn(dtype: Any) -> Network:
    """A network with ReLU, max pooling, batch norm and dropout, and Adam to train it."""
    net = layers.models.cnn(BATCH[1:], dropout=0.25).astype(dtype)
    # With a smaller eps, the noise in a gradient that should be zero would be a full step.
    return net, layers.Adam(net.parameters(), lr=1e-3, eps=1e-3)


def smooth(dtype: Any) -> Network:
    """A network with no kink, and SGD, whose update is no further off than its gradient."""
    net = layers.Sequential(
        layers.Conv2d(1, 16, 3, padding=1),
        layers.Tanh(),
        layers.Conv2d(16, 32, 3, padding=1, bias=False),
        layers.BatchNorm2d(32),
        layers.GELU(),
        layers.AvgPool2d(2),
        layers.Flatten(),
        layers.Linear(32 * 6 * 6, 10),
    ).astype(dtype)
    return net, layers.SGD(net.parameters(), lr=0.1, momentum=0.9)


def training_step(net: layers.Layer, trainer: layers.Trainer) -> Callable[..., cw.Tensor]:
    """A step from images and labels to the loss, with a one-cycle schedule."""
    schedule = layers.OneCycleLR(trainer, trainer.lr, total_steps=10)

    def step(images: Any, labels: Any) -> cw.Tensor:
        loss = cw.cross_entropy(net(images), labels)
        loss.backward()
        trainer.step()
        schedule.step()
        return loss

    return step


def _state(net: layers.Layer) -> dict[str, Array]:
    return {name: x.numpy().astype(np.float64) for name, x in net.state_dict().items()}


def _train(
    t: Trial, network: Callable[[Any], Network], autocast: DataType | None
) -> dict[str, Array]:
    """The losses of four steps, and how far those moved each weight and statistic."""
    random = np.random.default_rng(0)
    net, trainer = network(t.dtype)
    for weight in net.parameters():  # devices may round their own initial values differently
        values = random.normal(size=weight.shape) * np.prod(weight.shape[1:]) ** -0.5
        weight.assign(t.rounded(values / 2))
    cw.seed(5)
    start, step = _state(net), training_step(net, trainer)
    compiled = cw.jit(step)
    with cw.autocast(None if t.is_reference else autocast):
        losses = [
            (step if t.is_reference else compiled)(images, np.arange(len(images)) % 10).item()
            for images in t.rounded(random.normal(size=(4, *BATCH)))
        ]
    if compiled.plan:
        t.algorithms.append(f"a graph of {len(compiled.plan.steps)} steps")
    moves = {f"the move of {name}": end - start[name] for name, end in _state(net).items()}
    return {"losses": np.array(losses), **moves}


def agrees(
    t: Trial, network: Callable[[Any], Network], tolerance: float, autocast: DataType | None = None
) -> None:
    """Jitted steps on the device give the losses and weights of plain steps on NumPy."""
    for label, values in _train(t, network, autocast).items():
        allowed = tolerance / 10 if label == "losses" else tolerance
        t.check(label, values, tolerance=allowed, by_norm=True)


def same_bits(t: Trial) -> None:
    """A deterministic handler trains to the same bits twice."""
    first, second = (_train(t, cnn, None) for _ in range(2))
    for label in first:
        t.check(label, second[label], first[label], 0)


CASES = [
    Case("training cnn", agrees, DataType.FLOAT64, network=cnn, tolerance=1e-8),
    Case("training cnn", agrees, network=cnn, tolerance=5e-2),
    Case(
        "training cnn autocast to bfloat16 from",
        agrees,
        network=cnn,
        tolerance=0.5,
        autocast=DataType.BFLOAT16,
    ),
    Case("training cnn deterministic", same_bits, handler=DETERMINISTIC),
    Case("training smooth", agrees, network=smooth, tolerance=2e-3),
    Case("training smooth TF32", agrees, handler=TF32, network=smooth, tolerance=2e-2),
    *(
        Case(
            f"training smooth autocast to {half} from",
            agrees,
            network=smooth,
            tolerance=x,
            autocast=half,
        )
        for half, x in {DataType.FLOAT16: 2e-2, DataType.BFLOAT16: 8e-2}.items()
    ),
]
