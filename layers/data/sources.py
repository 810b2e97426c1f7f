"""Where data sets come from."""

import os
from collections.abc import Sequence
from pathlib import Path

from layers.data import idx
from layers.data.dataset import DataError, Dataset, PerChannel
from layers.state import Array

_FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def load(
    path: str | os.PathLike[str],
    *,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    classes: Sequence[str] | None = None,
) -> tuple[Dataset, Dataset]:
    """The training and the test set in a folder of IDX files, plain or gzip.

    Both are normalised by the training set's statistics, unless `mean` and `std` are given.
    """
    folder = Path(path).expanduser()
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise DataError(f"{folder} {problem}; expected a folder of IDX files")
    train, test = (_split(folder, split) for split in ("train", "test"))
    if train[0].shape[1:] != test[0].shape[1:]:
        raise DataError(
            f"in {folder}, training images have shape {train[0].shape[1:]} "
            f"and test images {test[0].shape[1:]}"
        )
    if classes is None:
        classes = [str(label) for label in range(int(max(train[1].max(), test[1].max())) + 1)]
    training = Dataset(*train, classes, mean, std)
    return training, Dataset(*test, classes, training.mean, training.std)


def sample() -> tuple[Dataset, Dataset]:
    """The first 4,000 training and 1,000 test images of Fashion-MNIST (Zalando SE, MIT licence)."""
    return load(Path(__file__).with_name("fashion_mnist"), classes=_FASHION)


def _split(folder: Path, split: str) -> tuple[Array, Array]:
    paths = [idx.find(folder, split, part) for part in ("images", "labels")]
    images, labels = map(idx.read, paths)
    if images.ndim != 3 or labels.shape != images.shape[:1]:
        raise DataError(
            f"{paths[0]} has shape {images.shape} and {paths[1].name} {labels.shape}; "
            "expected (N, H, W) images and N labels"
        )
    return images[:, None], labels
