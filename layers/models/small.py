"""Networks for small pictures."""

import numpy as np

import cudnnwrap as cw
from layers.nn.activation import ReLU
from layers.nn.containers import Sequential
from layers.nn.convolution import Conv2d
from layers.nn.dropout import Dropout
from layers.nn.layer import Layer
from layers.nn.linear import Linear
from layers.nn.normalization import BatchNorm2d
from layers.nn.pooling import AdaptiveAvgPool2d, MaxPool2d
from layers.nn.shaping import Flatten

_MOST_CELLS = 32 * 32
"""Of the last feature map, for a picture of 128 x 128. Each costs 8,192 weights."""
_POOLED_SIDE = 8


def cnn(
    shape: tuple[int, ...] = (1, 28, 28),
    num_classes: int = 10,
    dropout: float = 0.0,
    *,
    pool: bool = True,
) -> Sequential:
    """Two convolutions with batch norm and pooling, then two dense layers.

    Args:
        shape: of one picture, (C, H, W).
        num_classes: the number of outputs.
        dropout: the share of values dropped before the last layer.
        pool: whether pictures of more than 128 x 128 pixels have their features averaged down to
            8 x 8. Without it, the first dense layer takes 512 weights for each pixel.
    """
    if np.shape(shape) != (3,):
        raise cw.ShapeError(f"cnn takes the shape of one picture, (C, H, W); got {shape}")
    channels, height, width = shape
    if min(height, width) < 4:
        raise cw.ShapeError(f"cnn pools twice, so it needs 4 x 4 pixels or more; got {shape}")
    cells = height // 4, width // 4
    flatten: Layer = Flatten()
    if pool and cw.volume(cells) > _MOST_CELLS:
        cells = min(cells[0], _POOLED_SIDE), min(cells[1], _POOLED_SIDE)
        flatten = Sequential(AdaptiveAvgPool2d(cells), flatten)  # the weights keep their names
    return Sequential(
        *_stage(channels, 32),
        *_stage(32, 64),
        flatten,
        Linear(64 * cw.volume(cells), 128),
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
