"""Where data sets come from."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data import cifar, folders, idx, npz
from layers.data.augmentation import Augment, kinds_in
from layers.data.dataset import Dataset, class_names
from layers.data.errors import DataError, note_left_out, reading
from layers.data.images import DeeperPictureError, at_shape, natural_form, probe_depth
from layers.data.parts import Parts, numbered_ids, split
from layers.data.preprocessing import (
    Depth,
    PerChannel,
    Size,
    chosen_depth,
    height_and_width,
    mode_for,
    normalization,
)
from layers.data.splits import Splits, checked_splits
from layers.data.tree import entries
from layers.state import Array

_FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_EXPECTED = (
    "expected train-images-idx3-ubyte and the other IDX files in a folder, a folder of CIFAR's "
    "binary files, a folder with a subfolder of pictures for each class, or an .npz file"
)


def load(
    path: str | os.PathLike[str],
    *,
    size: Size | None = None,
    channels: int | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    depth: Depth | None = None,
    augment: Augment = False,
    classes: Sequence[str] | None = None,
    splits: Splits | None = None,
    seed: int = 0,
) -> tuple[Dataset, Dataset]:
    """The training and the test set in IDX files, CIFAR files, an .npz or folders of pictures.

    Args:
        size: a side or (height, width). Pictures are resized to cover it, and cut to their centre.
        channels: 1 for grey, 3 for RGB, 4 for RGBA.
        mean, std: of pixels from 0 to 1; by default the training set's, for both sets.
        depth: 8 or 16 bits a channel, or "auto" for 16 if any picture has more than 8. That is the
            default, except with a data set's `preprocessing`, which names no depth if it is 8.
        augment: True, or some of "flip" and "crop", for the training set's shuffled batches.
        classes: the names, in the order of their labels.
        splits: the names of the training and the test split, or of the first alone, to have a test
            set split off it. "none" takes the top folders for classes, whatever they hold.
        seed: of the split, where the data has no test set.
    """
    path, seed = Path(path).expanduser(), cw.arguments.integer(seed, "seed", least=0)
    sides, kinds = None if size is None else height_and_width(size), kinds_in(augment)
    if channels is not None:
        mode_for(channels)
    classes = None if classes is None else class_names(classes)
    depth = chosen_depth(depth, size, channels, mean, std)

    found = _read(path, classes, checked_splits(splits), depth)
    train, test = (found.train, found.test) if found.test else split(found.train, seed)
    if classes is None:
        classes = found.classes
    labels: Sequence[Array] = train.labels, test.labels
    if not found.from_names:
        labels, classes = numbered_ids(labels, classes)
    classes = class_names(classes, *labels)
    if np.uint16 in (train.pictures.dtype, test.pictures.dtype):
        depth = 16
    if sides is None or channels is None:
        own, depth = natural_form(train.pictures, seed, depth)
        if train.pictures.shape[1:] != test.pictures.shape[1:]:
            _require_given(path, train.pictures.shape[1:], test.pictures.shape[1:], sides, channels)
        sides, channels = sides or own[1:], channels or own[0]
    shape = int(channels), *sides
    # Refused now, and not after all the decoding.
    normalization(0 if mean is None else mean, 1 if std is None else std, channels)

    def datasets(depth: Depth) -> tuple[Dataset, Dataset]:
        images = [at_shape(part.pictures, shape, depth) for part in (train, test)]
        for some in images if depth == "auto" else ():
            probe_depth(some)
        first = Dataset(images[0], labels[0], classes, mean, std, augment=kinds)
        return first, Dataset(images[1], labels[1], classes, first.mean, first.std)

    # Starting again at the first deeper picture spares all other sets a pass over their files.
    with suppress(DeeperPictureError):
        return datasets(depth)
    return datasets(16)


def sample(**options: Any) -> tuple[Dataset, Dataset]:
    """The first 4,000 training and 1,000 test images of Fashion-MNIST (Zalando SE, MIT licence).

    It takes the options of `load`.
    """
    if options.get("classes") is None:
        options["classes"] = _FASHION
    return load(Path(__file__).with_name("fashion_mnist"), **options)


def _read(path: Path, classes: Sequence[str] | None, splits: Splits | None, depth: Depth) -> Parts:
    with reading(path):
        if path.is_file() and _is_archive(path):
            return npz.read(path, classes, splits, depth)
        if not path.is_dir():
            raise DataError(
                f"{path} {'is a file' if path.exists() else 'does not exist'}; {_EXPECTED}"
            )
        files = [Path(path, entry.name) for entry in entries(path)]
        for reader in (idx, cifar):
            if reader.is_in(path):
                if splits is not None:
                    raise DataError(f"splits is for folders of pictures and .npz files, not {path}")
                parts: Parts = reader.read(path)
                return parts
        archives = list(filter(_is_archive, files))
        if pictures := folders.read(path, classes, splits):
            for archive in archives:
                note_left_out(archive, "the pictures beside it are used; give its path to use it")
            return pictures
    if len(archives) == 1:
        return npz.read(archives[0], classes, splits, depth)
    if archives:
        raise DataError(f"{path} has {', '.join(file.name for file in archives)}; give one of them")
    if (path / "data_batch_1").exists() or (path / "meta").is_file():
        raise DataError(f"{path} has CIFAR's pickles, which could run code; get the binary version")
    raise DataError(f"{path} holds no data set; {_EXPECTED}")


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _require_given(
    path: Path,
    train: tuple[int, ...],
    test: tuple[int, ...],
    sides: tuple[int, int] | None,
    channels: int | None,
) -> None:
    """Where two arrays differ, neither is the one to follow."""
    if (sides is None and train[1:] != test[1:]) or (channels is None and train[0] != test[0]):
        raise DataError(
            f"in {path}, training images have shape {train} and test images {test}; "
            "give size= and channels= to convert both"
        )
