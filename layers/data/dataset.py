"""Dataset: labelled pictures, served in normalised batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data.augmentation import Augment, Augmentation, kinds_in
from layers.data.errors import DataError, allocating
from layers.data.images import LazyImages, checksum, pieces, sample_of
from layers.data.preprocessing import PerChannel, Picture, normalization, normalize, preprocess
from layers.state import Array

Batch = tuple[Array, Array]
Share = Callable[[int], slice]
"""From the length of a batch to the part of it that one rank takes."""
_MOST_UNUSED_CLASSES = 1 << 15
"""More than ImageNet-21k has, so that any part of it can keep its numbering."""


@dataclass
class Batches(Iterator[Batch]):
    """One pass over a data set, which tells `prefetch` whether its batches are slow to make."""

    remaining: Iterator[Batch]
    streamed: bool

    def __next__(self) -> Batch:
        return next(self.remaining)


class Dataset:
    """`images` (uint8 or uint16, N C H W) with their `labels`, which count into `classes`.

    Batches are `(images / 255 - mean) / std` in float32, with 65535 for uint16. By default `mean`
    and `std` are each channel's own; give a test set those of its training set. `augment` is True,
    "flip" or "crop".
    """

    def __init__(
        self,
        images: Any,
        labels: Any,
        classes: Sequence[str] | None = None,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        *,
        augment: Augment = False,
    ) -> None:
        self.images = images if isinstance(images, LazyImages) else np.asarray(images)
        self.augment, shape, labels = kinds_in(augment), self.images.shape, np.asarray(labels)
        if self.images.dtype not in (np.uint8, np.uint16) or len(shape) != 4 or 0 in shape:
            raise DataError(
                "images must be uint8 or uint16 of shape (N, C, H, W), and not empty; "
                f"got {self.images.dtype} of shape {shape}"
            )
        if labels.shape != shape[:1] or labels.dtype.kind not in "iu":
            raise DataError(
                f"{shape[0]} images need as many integer labels; "
                f"got {labels.dtype} of shape {labels.shape}"
            )
        self.classes = class_names(classes, labels)
        self.labels = labels.astype(np.int64)
        own = _statistics(self.images) if mean is None or std is None else (None, None)
        self.mean, self.std = normalization(
            own[0] if mean is None else mean, own[1] if std is None else std, shape[1]
        )

    def __len__(self) -> int:
        return len(self.images)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The options with which `load` and `preprocess` give what the batches hold."""
        _, channels, *size = self.images.shape
        options = {"size": size, "channels": channels, "mean": [*self.mean], "std": [*self.std]}
        return options | {"depth": 16} if self.images.dtype == np.uint16 else options

    def preprocess(self, image: Picture) -> Array:
        """A picture or its file as float32 (C, H, W), as a batch would hold it."""
        return preprocess(image, **self.preprocessing)

    def batch_count(self, batch_size: int) -> int:
        """A single leftover sample joins the batch before it, since batch norm needs two."""
        whole, left = divmod(len(self), cw.arguments.integer(batch_size, "batch_size", least=1))
        return max(whole + (left > 1), 1)

    def batches(
        self,
        batch_size: int,
        shuffle: np.random.Generator | None = None,
        skip: int = 0,
        *,
        share: Share = slice,
    ) -> Iterator[Batch]:
        """Every sample once, as (images, labels), but for the first `skip` batches.

        With a generator they are shuffled and augmented. This call draws all that it needs.
        With a `share`, such as `world.share`, only those images are made; the labels stay whole.
        """
        count = self.batch_count(batch_size)
        skip = cw.arguments.integer(skip, "skip", least=0, below=count + 1)
        if shuffle is None:
            order, augmentation = np.arange(len(self)), None
        elif isinstance(shuffle, np.random.Generator):
            order = shuffle.permutation(len(self))
            augmentation = Augmentation(self.augment, self.images.shape, shuffle)
        else:
            raise cw.ArgumentTypeError(
                f"shuffle must be None or a generator, np.random.default_rng(seed); got {shuffle!r}"
            )

        def batch(samples: Array) -> Batch:
            own = samples[share(len(samples))]
            with allocating((len(own), *self.images.shape[1:])):
                images = self.images[own]
                if augmentation:
                    images = augmentation(images, own)
                return normalize(images, self.mean, self.std), self.labels[samples]

        groups = np.split(order, np.arange(1, count) * batch_size)[skip:]
        return Batches(map(batch, groups), streamed=isinstance(self.images, LazyImages))

    def checksum(self) -> int:
        """Of all images. For a streamed folder, it reads every file and decodes none."""
        return checksum(self.images)

    def __repr__(self) -> str:
        return (
            f"<Dataset of {len(self)} images {self.images.shape[1:]}, {len(self.classes)} classes>"
        )


def class_names(classes: Sequence[str] | None, *labels: Array) -> list[str]:
    """`classes`, or else numbers, checked to have a name for each of the labels."""
    if isinstance(classes, str | int):
        raise DataError(f"classes must be a list of names; got {classes!r}")
    count = max(int(some.max()) for some in labels) + 1 if classes is None else len(classes)
    for some in labels:
        if (bad := some[(some < 0) | (some >= count)]).size:
            raise DataError(f"label {bad[0]} is out of range: labels go from 0 to {count - 1}")
    if classes is not None:
        return list(map(str, classes))
    if count > _MOST_UNUSED_CLASSES + (used := len(np.unique(np.concatenate(labels)))):
        raise DataError(
            f"{used:,} different labels go up to {count - 1:,}, and would make as many classes; "
            "number them from 0: classes, labels = np.unique(labels, return_inverse=True)"
        )
    return list(map(str, range(count)))


def _statistics(images: Array | LazyImages) -> tuple[Array, Array]:
    """Each channel's mean and deviation, from 0 to 1. A flat channel gets a deviation of 1."""
    sample = None if isinstance(images, np.ndarray) else sample_of(len(images))
    count, sums = 0, np.zeros((2, images.shape[1]))  # the squares of 16 bits would overflow int64
    for piece in pieces(images, sample):
        count += piece[:, 0].size
        sums[0] += np.einsum("nchw->c", piece, dtype=np.int64)
        sums[1] += np.einsum("nchw,nchw->c", piece, piece, dtype=np.int64)
    mean, square = sums / count
    deviation, white = np.sqrt(np.maximum(square - mean**2, 0)), 256**images.dtype.itemsize - 1
    return mean / white, np.where(deviation > 0, deviation / white, 1)
