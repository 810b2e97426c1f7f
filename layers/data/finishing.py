"""From stored integers to a batch of pictures: crop, flip, normalisation and mixup.

Each takes NumPy arrays or tensors, and gives the same bits for both.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import cudnnwrap as cw
from layers.data.preprocessing import Normalization
from layers.data.stored import Finish
from layers.state import Array

IGNORED = -100
"""The label of a pixel that `cw.cross_entropy` leaves out."""


@dataclass(frozen=True)
class PictureFinish(Finish):
    """Finishes inputs that are a dict with "pixels", and targets that are one with "labels".

    Both may also have "moves" for `moved`, and mixup's "weights".
    """

    normalization: Normalization
    class_count: int

    def inputs(self, stored: dict[str, Any]) -> Any:
        pixels = stored["pixels"]
        images = self.normalization(
            moved(pixels, stored["moves"], 0) if "moves" in stored else pixels
        )
        return _blend(images[1:], images[:-1], stored["weights"][1:]) if self.mixes else images

    def targets(self, stored: dict[str, Any]) -> Any:
        labels = stored["labels"]
        if "moves" in stored:
            labels = moved_masks(labels, stored["moves"])
        labels = labels.astype(np.int64)
        if not self.mixes:
            return labels
        classes = np.arange(self.class_count).reshape(-1, *[1] * (labels.ndim - 1))
        one_hot = (labels[:, None] == classes).astype(np.float32)
        return _blend(one_hot, one_hot[np.arange(-1, len(labels) - 1)], stored["weights"])


def moved(images: Any, moves: Any, fill: int) -> Any:
    """(N, C, H, W) integers, shifted and flipped. An array may be changed in place.

    A row of `moves` has the row and the column that become the picture's top left corner, and 1 if
    it is then mirrored. What comes from outside the picture is `fill`.
    """
    if isinstance(images, np.ndarray):
        return _moved_by_rows(images, moves, fill)
    height, width = images.shape[2:]
    down, across = np.arange(height, dtype=np.int32), np.arange(width, dtype=np.int32)
    rows = moves[:, :1] + down
    columns = moves[:, 1:2] + cw.where(moves[:, 2:] > 0, width - 1 - across, across)
    inside = []
    for axis, wanted in (2, rows[:, None, :, None]), (3, columns[:, None, None, :]):
        nearest = cw.clip(wanted, 0, images.shape[axis] - 1)
        images = cw.take_along_axis(images, nearest, axis)
        inside.append(nearest == wanted)
    return cw.where(inside[0] & inside[1], images, fill)


def moved_masks(masks: Any, moves: Any) -> Any:
    """Like `moved`, for (N, H, W) labels. What comes from outside is ignored."""
    return moved(masks.astype(np.int32)[:, None], moves, IGNORED)[:, 0]


def _moved_by_rows(images: Array, moves: Array, fill: int) -> Array:
    """NumPy copies whole rows of pixels several times faster than it gathers single ones."""
    margins = abs(moves[:, :2]).max(axis=0, initial=0)
    if margins.any():
        padded = np.pad(images, [(0, 0), (0, 0), *zip(margins, margins)], constant_values=fill)
        windows = sliding_window_view(padded, images.shape[1:], axis=(1, 2, 3))
        tops, lefts = (moves[:, :2] + margins).T
        images = windows[np.arange(len(images)), 0, tops, lefts]
    flipped = moves[:, 2] > 0
    images[flipped] = images[flipped, :, :, ::-1]
    return images


def _blend(first: Any, second: Any, weights: Any) -> Any:
    """`weights * first + (1 - weights) * second` for each row. An array `first` is overwritten."""
    weights = weights.reshape(len(weights), *[1] * (first.ndim - 1))
    rest = second * (1 - weights)
    first *= weights
    first += rest
    return first
