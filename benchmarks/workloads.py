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
    """Takes a side's namespace of layer classes, and returns the layers of a Sequential."""
    shape: tuple[int, ...]
    cpu_batch: int
    gpu_batch: int
    trains: bool = True

    def batch(self, device: str) -> tuple[Array, Array]:
        count, rng = self.cpu_batch if device == "cpu" else self.gpu_batch, np.random.default_rng(0)
        return rng.standard_normal((count, *self.shape), np.float32), rng.integers(0, 10, count)


def weights(shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """The same starting values for every side, for the parameters of these shapes."""
    rng = np.random.default_rng(1)

    def start(name: str, shape: tuple[int, ...]) -> Any:
        is_scale = len(shape) == 1 and name.endswith("weight")  # of a batch norm
        values = rng.uniform(-1, 1, shape) / np.sqrt(np.prod(shape[1:] or shape))
        return values + 1 if is_scale else values

    return {name: start(name, shape).astype(np.float32) for name, shape in sorted(shapes.items())}


def _dense(nn: Any, *widths: int) -> list[Any]:
    """Linear layers of these widths, with ReLU between them."""
    return [x for pair in pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU())][:-1]


def _stage(nn: Any, *channels: int) -> list[Any]:
    """3x3 convolutions through these channels, each with batch norm and ReLU, and then pooling."""
    pairs = pairwise(channels)
    return [*(x for p in pairs for x in (*_conv_and_norm(nn, *p, 3), nn.ReLU())), nn.MaxPool2d(2)]


def _cnn(nn: Any) -> list[Any]:
    return [*_stage(nn, 1, 32), *_stage(nn, 32, 64), nn.Flatten(), *_dense(nn, 3136, 128, 10)]


def vgg(nn: Any, width: int = 64) -> list[Any]:
    widths = pairwise([3, width, 2 * width, 4 * width])
    stages = [layer for a, b in widths for layer in _stage(nn, a, b, b)]
    return [*stages, nn.Flatten(), nn.Linear(64 * width, 10)]


def _conv_and_norm(
    nn: Any, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> list[Any]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    ]


def _block(nn: Any, in_channels: int, width: int, out_channels: int, stride: int) -> list[Any]:
    """A ResNet block: a bottleneck if it widens its output, and else a basic one."""
    shapes = [(in_channels, width, 3, stride), (width, out_channels, 3, 1)]
    if out_channels > width:
        shapes = [
            (in_channels, width, 1, 1),
            (width, width, 3, stride),
            (width, out_channels, 1, 1),
        ]
    body = [x for shape in shapes for x in (*_conv_and_norm(nn, *shape), nn.ReLU())][:-1]
    shortcut = (
        None
        if in_channels == out_channels
        else nn.Sequential(*_conv_and_norm(nn, in_channels, out_channels, 1, stride))
    )
    return [nn.Residual(*body, shortcut=shortcut), nn.ReLU()]


def resnet(nn: Any, depths: tuple[int, ...], expansion: int, width: int = 64) -> list[Any]:
    net, channels = [*_conv_and_norm(nn, 3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for number in range(depth):
            in_channels, channels = channels, expansion * width << stage
            net += _block(
                nn, in_channels, width << stage, channels, 2 if stage and not number else 1
            )
    return [*net, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


WORKLOADS = {
    "tiny": Workload(lambda nn: _dense(nn, 64, 64, 64, 10), (64,), 32, 32),
    "mlp": Workload(lambda nn: _dense(nn, 784, 256, 128, 10), (784,), 128, 128),
    "cnn": Workload(_cnn, (1, 28, 28), 128, 128),
    "vgg": Workload(vgg, (3, 32, 32), 64, 512),
    "resnet50": Workload(lambda nn: resnet(nn, (3, 4, 6, 3), 4), (3, 224, 224), 8, 256),
    "resnet18-infer": Workload(lambda nn: resnet(nn, (2, 2, 2, 2), 1), (3, 224, 224), 1, 1, False),
}
