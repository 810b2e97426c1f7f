"""Networks for small pictures."""

import numpy as np

import cudnnwrap as cw
from layers.activation import ReLU
from layers.containers import Sequential
from layers.convolution import Conv2d
from layers.dropout import Dropout
from layers.layer import Layer
from layers.linear import Linear
from layers.normalization import BatchNorm2d
from layers.pooling import MaxPool2d
from layers.shaping import Flatten


def cnn(
    shape: tuple[int, ...] = (1, 28, 28), num_classes: int = 10, dropout: float = 0.0
) -> Sequential:
    """Two convolutions with batch norm and pooling, then two dense layers, for (C, H, W) input."""
    if np.shape(shape) != (3,):
        raise cw.ShapeError(f"cnn takes the shape of one picture, (C, H, W); got {shape}")
    channels, height, width = shape
    if min(height, width) < 4:
        raise cw.ShapeError(f"cnn pools twice, so it needs 4 x 4 pixels or more; got {shape}")
    return Sequential(
        *_stage(channels, 32),
        *_stage(32, 64),
        Flatten(),
        Linear(64 * (height // 4) * (width // 4), 128),
        ReLU(),
        *([Dropout(dropout)] if dropout else []),
        Linear(128, num_classes),
    )


def _stage(before: int, after: int) -> list[Layer]:
    return [
        Conv2d(before, after, 3, padding=1, bias=False),
        BatchNorm2d(after),
        ReLU(),
        MaxPool2d(2),
    ]
