"""Dataset: labelled pictures, served in normalised batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import cudnnwrap as cw
from layers.data.augmentation import Augment, Augmentation, augmentation_kinds
from layers.data.errors import DataError, allocating
from layers.data.images import LazyImages, checksum, chunks, sample_indices
from layers.data.preprocessing import (
    PerChannel,
    Picture,
    checked_mean_and_std,
    normalize,
    preprocess,
)
from layers.state import Array

Batch = tuple[Array, Array]
Share = Callable[[int], slice]
"""From the length of a batch to the slice of it that one rank takes."""
_MAX_UNUSED_CLASSES = 1 << 15
"""More than ImageNet-21k has, so that any part of it can keep its numbering."""


@dataclass
class Batches(Iterator[Batch]):
    """One pass over a data set, which tells `prefetch` whether its batches are slow to make."""

    remaining: Iterator[Batch]
    streamed: bool

    def __next__(self) -> Batch:
        return next(self.remaining)


class Dataset:
    """Labelled pictures, served in normalised batches. `load` makes these from files.

    A batch holds `(images / 255 - mean) / std` in float32, with 65535 for uint16. Each argument is
    also an attribute, and `len` gives the number of samples.

    Args:
        images: uint8 or uint16, of shape (N, C, H, W). The array is not copied.
        labels: N integers, each an index into `classes`.
        classes: the names of the classes; by default "0", "1" and so on, up to the highest label.
        mean, std: of pixels from 0 to 1, as one number or one for each channel. By default they
            are measured on `images`; give a test set those of its training set.
        augment: True, or some of "flip" and "crop", for shuffled batches. "flip" mirrors half of
            the pictures left to right, and "crop" shifts each by up to an eighth of its side.

    Example:
        >>> data = layers.data.Dataset(np.zeros((6, 3, 8, 8), np.uint8), [0, 1] * 3, ["cat", "dog"])
        >>> data
        <Dataset of 6 images (3, 8, 8), 2 classes>
    """

    def __init__(
        self,
        images: ArrayLike | LazyImages,
        labels: ArrayLike,
        classes: Sequence[str] | None = None,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        *,
        augment: Augment = False,
    ) -> None:
        self.images = images if isinstance(images, LazyImages) else np.asarray(images)
        self.augment, shape, labels = (
            augmentation_kinds(augment),
            self.images.shape,
            np.asarray(labels),
        )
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
        if mean is None or std is None:
            own_mean, own_std = _statistics(self.images)
            mean = own_mean.tolist() if mean is None else mean
            std = own_std.tolist() if std is None else std
        self.mean, self.std = checked_mean_and_std(mean, std, shape[1])

    def __len__(self) -> int:
        return len(self.images)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The options with which `load` and `preprocess` prepare pictures as this set does.

        They are `size`, `channels`, `mean`, `std` and, if it is 16, `depth`, all fit for JSON.
        """
        _, channels, *size = self.images.shape
        options = {"size": size, "channels": channels, "mean": [*self.mean], "std": [*self.std]}
        return options | {"depth": 16} if self.images.dtype == np.uint16 else options

    def preprocess(self, image: Picture) -> Array:
        """Prepare one picture exactly as a batch of this set would hold it.

        Args:
            image: a PIL image, or the path of a picture.

        Returns:
            A float32 array of shape (C, H, W).
        """
        return preprocess(image, **self.preprocessing)

    def batch_count(self, batch_size: int) -> int:
        """Count the batches in one pass over the set.

        The last batch may be smaller. A single leftover sample joins the batch before it, since
        batch norm needs two.

        Args:
            batch_size: the samples in a full batch.
        """
        whole, left = divmod(len(self), cw.arguments.integer(batch_size, "batch_size", least=1))
        return max(whole + 1 if left > 1 else whole, 1)

    def batches(
        self,
        batch_size: int,
        shuffle: np.random.Generator | None = None,
        skip: int = 0,
        *,
        share: Share | None = None,
    ) -> Iterator[Batch]:
        """Iterate once over all samples, in batches.

        Args:
            batch_size: the samples in a full batch; see `batch_count` for the last one.
            shuffle: a generator with which to shuffle and augment, such as
                `np.random.default_rng(0)`. This call draws all that it needs from it. With None,
                the samples come in order and are not augmented.
            skip: how many batches to leave out at the start, without decoding them. The others
                are what they would have been.
            share: a function, such as `world.share`, from a batch's length to the slice that this
                rank takes. Only those images are made; the labels are those of the whole batch.

        Returns:
            An iterator of NumPy arrays: float32 images (n, C, H, W) with int64 labels (n,).

        Example:
            >>> data = layers.data.Dataset(np.zeros((5, 1, 2, 2), np.uint8), [0, 1, 2, 3, 4])
            >>> for images, labels in data.batches(2):
            ...     print(images.shape, labels)
            (2, 1, 2, 2) [0 1]
            (3, 1, 2, 2) [2 3 4]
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
            own = samples if share is None else samples[share(len(samples))]
            with allocating((len(own), *self.images.shape[1:])):
                images = self.images[own]
                if augmentation:
                    images = augmentation(images, own)
                return normalize(images, self.mean, self.std), self.labels[samples]

        groups = np.split(order, np.arange(1, count) * batch_size)[skip:]
        return Batches(map(batch, groups), streamed=isinstance(self.images, LazyImages))

    def checksum(self) -> int:
        """A CRC-32 of all images, by which `fit` tells whether it resumes on the same ones.

        For a streamed folder, it reads every file and decodes none.
        """
        return checksum(self.images)

    def __repr__(self) -> str:
        return (
            f"<Dataset of {len(self)} images {self.images.shape[1:]}, {len(self.classes)} classes>"
        )


def class_names(classes: Sequence[str] | None, *labels: Array) -> list[str]:
    """`classes` as strings, or else numbers. It raises if a label has no class."""
    if isinstance(classes, str | int):
        raise DataError(f"classes must be a list of names; got {classes!r}")
    count = max(int(some.max()) for some in labels) + 1 if classes is None else len(classes)
    for some in labels:
        if (bad := some[(some < 0) | (some >= count)]).size:
            raise DataError(f"label {bad[0]} is out of range: labels go from 0 to {count - 1}")
    if classes is not None:
        return list(map(str, classes))
    used = len(np.unique(np.concatenate(labels)))
    if count > _MAX_UNUSED_CLASSES + used:
        raise DataError(
            f"{used:,} different labels go up to {count - 1:,}, and would make as many classes; "
            "number them from 0: classes, labels = np.unique(labels, return_inverse=True)"
        )
    return list(map(str, range(count)))


def _statistics(images: Array | LazyImages) -> tuple[Array, Array]:
    """Each channel's mean and deviation, from 0 to 1. A flat channel gets a deviation of 1."""
    sample = None if isinstance(images, np.ndarray) else sample_indices(len(images))
    count, sums = 0, np.zeros((2, images.shape[1]))  # the squares of 16 bits would overflow int64
    for chunk in chunks(images, sample):
        count += chunk[:, 0].size
        sums[0] += np.einsum("nchw->c", chunk, dtype=np.int64)
        sums[1] += np.einsum("nchw,nchw->c", chunk, chunk, dtype=np.int64)
    mean, square = sums / count
    deviation, white = np.sqrt(np.maximum(square - mean**2, 0)), 256**images.dtype.itemsize - 1
    return mean / white, np.where(deviation > 0, deviation / white, 1)
