"""Dataset: labelled pictures, served in normalised batches."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import cudnnwrap as cw
from layers.data.augmentation import Augment, Augmentation, augmentation_steps, positions
from layers.data.errors import DataError, allocating
from layers.data.finishing import PictureFinish
from layers.data.images import LazyArray, LazyImages, checksum, chunks, sample_indices
from layers.data.preprocessing import (
    Normalization,
    PerChannel,
    Picture,
    checked_mean_and_std,
    preprocess,
)
from layers.data.protocol import MOST_SAMPLES_TO_EVALUATE, Batch, BatchMaker, IndexedData
from layers.data.stored import StoredBatchMaker, Take, take_rows
from layers.state import Array

_MAX_UNUSED_CLASSES = 1 << 15
"""More than ImageNet-21k has, so that any part of it can keep its numbering."""
_MOST_PIXELS_TO_EVALUATE = 1 << 20
"""Bounds the memory that a default batch of large pictures takes."""


class PictureData(IndexedData):
    """Pictures, served in augmented and normalised batches. A subclass adds their targets."""

    holds_pictures = True

    classes: list[str]
    _has_masks = False

    def __init__(
        self,
        images: ArrayLike | LazyImages,
        mean: PerChannel | None,
        std: PerChannel | None,
        augment: Augment,
    ) -> None:
        self.images = images if isinstance(images, LazyImages) else np.asarray(images)
        self.augment, shape = augmentation_steps(augment, self._has_masks), self.images.shape
        if self.images.dtype not in (np.uint8, np.uint16) or len(shape) != 4 or 0 in shape:
            raise DataError(
                "images must be uint8 or uint16 of shape (N, C, H, W), and not empty; "
                f"got {self.images.dtype} of shape {shape}"
            )
        self.streamed = isinstance(self.images, LazyImages)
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

    def batch_maker(self, shuffle: np.random.Generator | None) -> BatchMaker:
        return _PictureMaker(self, Augmentation(self.augment, self.images.shape, shuffle))

    def _labels(self) -> Array | LazyArray:
        """The stored label or mask of each sample."""
        raise NotImplementedError

    def _read(self, augmentation: Augmentation, own: Array, samples: Array) -> Batch:
        """The pixels of the samples in `own` and the labels of all `samples`, unfinished."""
        raise NotImplementedError

    def default_batch_size(self) -> int:
        fitting = _MOST_PIXELS_TO_EVALUATE // cw.volume(self.images.shape[2:])
        return max(min(MOST_SAMPLES_TO_EVALUATE, fitting), 1)

    def fingerprint(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "preprocessing": self.preprocessing,
            "samples": len(self),
            "labels_checksum": self._labels_checksum(),
            "pictures_checksum": self.checksum(),
            "checksum_is_whole": True,
        }

    def _labels_checksum(self) -> int:
        raise NotImplementedError

    def checksum(self) -> int:
        """A CRC-32 of all images, by which `fit` tells whether it resumes on the same ones.

        For a streamed folder, it reads every file and decodes none.
        """
        return checksum(self.images)

    def __repr__(self) -> str:
        what = f"{len(self)} images {self.images.shape[1:]}, {len(self.classes)} classes"
        return f"<{type(self).__name__} of {what}>"


class _PictureMaker(StoredBatchMaker):
    """Makes the batches of one pass over pictures."""

    finish: PictureFinish

    def __init__(self, data: PictureData, augmentation: Augmentation) -> None:
        self._data, self._augmentation, draws = data, augmentation, augmentation.deferred
        inputs: dict[str, Any] = {**draws}
        targets: dict[str, Any] = {
            k: x for k, x in draws.items() if k != "moves" or data._has_masks
        }
        in_memory = isinstance(data.images, np.ndarray) and augmentation.defers_all
        if in_memory:
            inputs["pixels"], targets["labels"] = data.images, np.asarray(data._labels())
        normalization = Normalization.of(data.images.dtype, data.mean, data.std)
        finish = PictureFinish(normalization, len(data.classes), mixes="weights" in draws)
        super().__init__((inputs, targets), finish, in_memory)

    def sample_bytes(self) -> int:
        images = self._data.images
        return cw.volume(images.shape[1:]) * images.dtype.itemsize

    def stored(self, needed: Array, samples: Array, take: Take = take_rows) -> Batch:
        try:
            inputs, targets = super().stored(needed, samples, take)
            if not self.in_memory:
                read = self._data._read(self._augmentation, needed, samples)
                inputs["pixels"], targets["labels"] = read
        except MemoryError:
            with allocating((len(needed), *self._data.images.shape[1:])):
                raise
        return inputs, targets

    def __call__(self, own: Array, samples: Array) -> Batch:
        needed, kept = own, None
        if self.finish.mixes and len(own):  # the blends of a run of samples that has all of `own`
            places = positions(own, samples)
            needed = self.finish.rows_needed(samples, slice(places.min(), places.max() + 1))
            kept = places - places.min() if (np.diff(places) != 1).any() else None
        inputs, targets = self.stored(needed, samples)
        with allocating((len(own), *self._data.images.shape[1:])):
            images = self.finish.inputs(inputs)
            return images if kept is None else images[kept], self.finish.targets(targets)


class Dataset(PictureData):
    """Labelled pictures, served in normalised batches. `load` makes these from files.

    A batch holds `(images / 255 - mean) / std` in float32, with 65535 for uint16. Each argument is
    also an attribute, and `len` gives the number of samples.

    Args:
        images: uint8 or uint16, of shape (N, C, H, W). The array is not copied.
        labels: N integers, each an index into `classes`.
        classes: the names of the classes; by default "0", "1" and so on, up to the highest label.
        mean, std: of pixels from 0 to 1, as one number or one for each channel. By default they
            are measured on `images`; give a test set those of its training set.
        augment: for shuffled batches: any, or a list, of "flip", which mirrors half of the pictures
            left to right; "crop", which shifts each by up to an eighth of its side; a
            `RandomResizedCrop`, `ColorJitter` or `MixUp`; and `function(image, generator)`, which
            returns an array like `image`, (C, H, W). True is "flip" and "crop".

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
        super().__init__(images, mean, std, augment)
        labels = np.asarray(labels)
        if labels.shape != (len(self),) or labels.dtype.kind not in "iu":
            raise DataError(
                f"{len(self)} images need as many integer labels; "
                f"got {labels.dtype} of shape {labels.shape}"
            )
        self.classes = class_names(classes, labels)
        self.labels = labels.astype(np.int64)

    def _labels(self) -> Array:
        return self.labels

    def _read(self, augmentation: Augmentation, own: Array, samples: Array) -> Batch:
        return augmentation.images(self.images, own), self.labels[samples]

    def _labels_checksum(self) -> int:
        return zlib.crc32(self.labels.tobytes())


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
