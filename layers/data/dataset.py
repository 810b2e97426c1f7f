"""Dataset: labelled pictures in memory, served in normalised batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.state import Array

PerChannel = float | Sequence[float]


class DataError(cw.ArgumentError):
    """Data cannot be read, or does not make a data set."""


class Dataset:
    """`images` (uint8, N C H W) with their `labels`, which count into `classes`.

    Batches are `(images / 255 - mean) / std` in float32. By default `mean` and `std` are each
    channel's own; give a test set those of its training set.
    """

    def __init__(
        self,
        images: Any,
        labels: Any,
        classes: Sequence[str] | None = None,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
    ) -> None:
        self.images, labels = np.asarray(images), np.asarray(labels)
        if self.images.dtype != np.uint8 or self.images.ndim != 4 or not self.images.size:
            raise DataError(
                "images must be uint8 of shape (N, C, H, W), and not empty; "
                f"got {self.images.dtype} of shape {self.images.shape}"
            )
        if labels.shape != self.images.shape[:1] or labels.dtype.kind not in "iu":
            raise DataError(
                f"{len(self.images)} images need as many integer labels; "
                f"got {labels.dtype} of shape {labels.shape}"
            )
        self.labels = labels.astype(np.int64)
        count = _MOST_CLASSES if classes is None else len(classes)
        if (bad := labels[(labels < 0) | (labels >= count)]).size:
            raise DataError(f"label {bad[0]} is out of range: labels go from 0 to {count - 1}")
        self.classes = list(map(str, range(self.labels.max() + 1) if classes is None else classes))
        own = _statistics(self.images) if mean is None or std is None else (None, None)
        self.mean = self._per_channel(own[0] if mean is None else mean, "mean")
        self.std = self._per_channel(own[1] if std is None else std, "std")
        if min(self.std) <= 0:
            raise DataError(f"std must be above 0; got {std}")

    def _per_channel(self, values: Any, name: str) -> list[float]:
        channels, array = self.images.shape[1], np.ravel(np.asarray(values, np.float64))
        if len(array) not in (1, channels) or not np.isfinite(array).all():
            raise DataError(f"{name} must be one finite number or {channels}; got {values}")
        return [float(value) for value in np.broadcast_to(array, channels)]

    def __len__(self) -> int:
        return len(self.images)

    def normalize(self, images: Array) -> Array:
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (self.mean, self.std))
        result: Array = images * (1 / (255 * std)).astype(np.float32)
        result -= (mean / std).astype(np.float32)
        return result

    def batch_count(self, batch_size: int) -> int:
        """A single leftover sample joins the batch before it, since batch norm needs two."""
        whole, left = divmod(len(self), cw.arguments.integer(batch_size, "batch_size", least=1))
        return max(whole + (left > 1), 1)

    def batches(
        self, batch_size: int, shuffle: np.random.Generator | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Every sample once, as (images, labels); in order, unless a generator shuffles them."""
        order = np.arange(len(self)) if shuffle is None else shuffle.permutation(len(self))
        cuts = np.arange(1, self.batch_count(batch_size)) * batch_size
        return ((self.normalize(self.images[s]), self.labels[s]) for s in np.split(order, cuts))

    def __repr__(self) -> str:
        return (
            f"<Dataset of {len(self)} images {self.images.shape[1:]}, {len(self.classes)} classes>"
        )


_MOST_CLASSES = 1 << 20


def _statistics(images: Array) -> tuple[Array, Array]:
    """Each channel's mean and deviation, from 0 to 1. A flat channel gets a deviation of 1."""
    mean = np.einsum("nchw->c", images, dtype=np.int64) / images[:, 0].size
    square = np.einsum("nchw,nchw->c", images, images, dtype=np.int64) / images[:, 0].size
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    return mean / 255, np.where(deviation > 0, deviation / 255, 1)
