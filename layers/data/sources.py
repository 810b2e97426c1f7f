"""Where data sets come from."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cudnnwrap as cw
from layers.data import cifar, folders, idx, npz
from layers.data.augmentation import Augment, kinds_in
from layers.data.dataset import Dataset, class_names
from layers.data.errors import DataError, reading
from layers.data.images import at_shape, natural_shape
from layers.data.parts import Parts, split
from layers.data.preprocessing import PerChannel, Size, height_and_width, mode_for, normalization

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
    augment: Augment = False,
    classes: Sequence[str] | None = None,
    seed: int = 0,
) -> tuple[Dataset, Dataset]:
    """The training and the test set in IDX files, CIFAR files, an .npz or folders of pictures.

    Args:
        size: a side or (height, width). Pictures are resized to cover it, and cut to their centre.
        channels: 1 for grey, 3 for RGB, 4 for RGBA.
        mean, std: of pixels from 0 to 1; by default the training set's, for both sets.
        augment: True, or some of "flip" and "crop", for the training set's shuffled batches.
        classes: the names, in the order of their labels.
        seed: of the split, where the data has no test set.
    """
    path, seed = Path(path).expanduser(), cw.arguments.integer(seed, "seed", least=0)
    sides, kinds = None if size is None else height_and_width(size), kinds_in(augment)
    if channels is not None:
        mode_for(channels)
    classes = None if classes is None else class_names(classes)

    found = _read(path, classes)
    train, test = (found.train, found.test) if found.test else split(found.train, seed)
    classes = class_names(found.classes if classes is None else classes, train.labels, test.labels)
    if sides is None or channels is None:
        own = natural_shape(train.pictures, seed)
        if train.pictures.shape[1:] != test.pictures.shape[1:]:
            _require_given(path, train.pictures.shape[1:], test.pictures.shape[1:], sides, channels)
        sides, channels = sides or own[1:], channels or own[0]
    shape = int(channels), *sides
    # Refused now, and not after all the decoding.
    normalization(0 if mean is None else mean, 1 if std is None else std, channels)

    first = Dataset(
        at_shape(train.pictures, shape), train.labels, classes, mean, std, augment=kinds
    )
    return first, Dataset(
        at_shape(test.pictures, shape), test.labels, classes, first.mean, first.std
    )


def sample(**options: Any) -> tuple[Dataset, Dataset]:
    """The first 4,000 training and 1,000 test images of Fashion-MNIST (Zalando SE, MIT licence).

    It takes the options of `load`.
    """
    if options.get("classes") is None:
        options["classes"] = _FASHION
    return load(Path(__file__).with_name("fashion_mnist"), **options)


def _read(path: Path, classes: Sequence[str] | None) -> Parts:
    with reading(path):
        if path.is_file() and _is_archive(path):
            return npz.read(path, classes)
        if not path.is_dir():
            raise DataError(
                f"{path} {'is a file' if path.exists() else 'does not exist'}; {_EXPECTED}"
            )
        for reader in (idx, cifar):
            if reader.is_in(path):
                parts: Parts = reader.read(path)
                return parts
        if pictures := folders.read(path, classes):
            return pictures
        archives = sorted(
            file for file in path.iterdir() if _is_archive(file) and file.name[0] != "."
        )
    if len(archives) == 1:
        return npz.read(archives[0], classes)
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
