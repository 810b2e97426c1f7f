"""The networks that are timed. One step is forward, cross-entropy, backward and Adam."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True)
class Workload:
    build: Callable[[Any], list[Any]]
    """From `layers` or `torch.nn`, whose names agree, to the layers of a Sequential."""
    shape: tuple[int, ...]
    cpu_batch: int
    gpu_batch: int

    def batch(self, device: str) -> tuple[Array, Array]:
        count, rng = self.cpu_batch if device == "cpu" else self.gpu_batch, np.random.default_rng(0)
        return rng.standard_normal((count, *self.shape), np.float32), rng.integers(0, 10, count)


def weights(shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """The same starting values for every side, for the parameters of these shapes."""
    rng = np.random.default_rng(1)
    return {
        name: (rng.uniform(-1, 1, shape) / np.sqrt(np.prod(shape[1:] or shape))).astype(np.float32)
        for name, shape in sorted(shapes.items())
    }


def _dense(nn: Any, *widths: int) -> list[Any]:
    return [x for pair in pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU())][:-1]


def _stage(nn: Any, *channels: int) -> list[Any]:
    convolutions = [
        (nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in pairwise(channels)
    ]
    return [*(layer for three in convolutions for layer in three), nn.MaxPool2d(2)]


def _cnn(nn: Any) -> list[Any]:
    return [*_stage(nn, 1, 32), *_stage(nn, 32, 64), nn.Flatten(), *_dense(nn, 3136, 128, 10)]


def _vgg(nn: Any) -> list[Any]:
    stages = _stage(nn, 3, 64, 64) + _stage(nn, 64, 128, 128) + _stage(nn, 128, 256, 256)
    return [*stages, nn.Flatten(), nn.Linear(4096, 10)]


WORKLOADS = {
    "tiny": Workload(lambda nn: _dense(nn, 64, 64, 64, 10), (64,), 32, 32),
    "mlp": Workload(lambda nn: _dense(nn, 784, 256, 128, 10), (784,), 128, 128),
    "cnn": Workload(_cnn, (1, 28, 28), 128, 128),
    "vgg": Workload(_vgg, (3, 32, 32), 64, 512),
}
