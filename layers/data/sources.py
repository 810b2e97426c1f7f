"""`load` and `sample`: from files to a training and a test set."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import cudnnwrap as cw
from layers.data import cifar, folders, idx, label_file, npz
from layers.data.augmentation import Augment, augmentation_steps, needs_full_pictures
from layers.data.dataset import Dataset, class_names
from layers.data.errors import DataError, note_left_out, reading
from layers.data.images import PictureOptions, at_their_depth, with_shape
from layers.data.preprocessing import (
    Depth,
    PerChannel,
    Size,
)
from layers.data.raw import RawData, renumber_ids, split_off_test
from layers.data.scanning import entries
from layers.data.splits import SplitNames, checked_splits
from layers.data.table import Columns
from layers.state import Array

_FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_EXPECTED = (
    "expected train-images-idx3-ubyte and the other IDX files in a folder, a folder of CIFAR's "
    "binary files, a folder with a subfolder of pictures for each class, an .npz file, or the "
    "path of a .csv file of names and labels"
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
    splits: SplitNames | None = None,
    seed: int = 0,
    columns: Columns | None = None,
    root: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
) -> tuple[Dataset, Dataset]:
    """Read a training and a test set from folders of pictures, a CSV, an .npz, or IDX or CIFAR.

    A set that would take more than 512 MiB once decoded or resized is streamed batch by batch.

    Args:
        path: a folder of IDX files, of CIFAR's binary files, or with a subfolder of pictures for
            each class, either directly or under train/ and test/; an .npz file; or a .csv or .tsv
            file with the name and the label of a picture in each row.
        size: a side or (height, width). Pictures are resized to cover it, and cut to their centre.
            By default arrays keep their size, and a folder gets one that suits its pictures.
        channels: 1 for grey, 3 for RGB, 4 for RGBA; by default the training set's own.
        mean, std: of pixels from 0 to 1, as one number or one for each channel; by default the
            training set's, for both sets.
        depth: 8 or 16 bits a channel, or "auto" for 16 if any picture has more than 8. That is the
            default, except with a data set's `preprocessing`, which names no depth if it is 8.
        augment: for the training set's shuffled batches, as in `Dataset`. True flips and shifts.
        classes: the names, in the order of their labels; by default the data's own.
        splits: the names of the training and the test split, or of the first alone, to have a test
            set split off it. "none" takes the top folders for classes, whatever they hold.
        seed: chooses the test set where the data has none, which is a fifth of each class.
        columns: for a CSV, the headings, or indices from 0, of the names and of the labels; by
            default they are found.
        root: for a CSV, the folder from which its names start; by default its own folder, or the
            subfolder of that which has the pictures.
        encoding: for a CSV, such as "cp1252"; by default UTF-8 or UTF-16.

    Returns:
        The training set and the test set.

    Raises:
        DataError: if the data is damaged or ambiguous.

    Example:
        >>> np.savez("set.npz", images=np.zeros((10, 8, 8), np.uint8), labels=["cat", "dog"] * 5)
        >>> train, test = layers.data.load("set.npz")
        >>> train.images.shape, len(test), train.classes
        ((8, 1, 8, 8), 2, ['cat', 'dog'])
    """
    path, seed = Path(path).expanduser(), cw.arguments.integer(seed, "seed", least=0)
    options, steps = PictureOptions(size, channels, mean, std, depth), augmentation_steps(augment)
    classes = None if classes is None else class_names(classes)
    table_options = label_file.TableOptions(
        columns, None if root is None else Path(root).expanduser(), encoding
    )
    found = _read(path, classes, checked_splits(splits), options.depth, table_options)
    train, test = (found.train, found.test) if found.test else split_off_test(found.train, seed)
    if classes is None:
        classes = found.classes
    labels: Sequence[Array] = train.labels, test.labels
    if not found.from_names:
        labels, classes = renumber_ids(labels, classes)
    classes = class_names(classes, *labels)
    _require_same_or_given_shape(path, train.pictures.shape[1:], test.pictures.shape[1:], options)
    shape, depth = options.shape_and_depth(train.pictures, seed)
    if np.uint16 in (train.pictures.dtype, test.pictures.dtype):
        depth = 16

    def datasets(depth: Depth) -> tuple[Dataset, Dataset]:
        images = with_shape(train.pictures, shape, depth, stream=needs_full_pictures(steps))
        test_images = with_shape(test.pictures, shape, depth)
        first = Dataset(images, labels[0], classes, mean, std, augment=steps)
        return first, Dataset(test_images, labels[1], classes, first.mean, first.std)

    return at_their_depth(datasets, depth)


def sample(
    *,
    size: Size | None = None,
    channels: int | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    depth: Depth | None = None,
    augment: Augment = False,
    classes: Sequence[str] | None = None,
    splits: SplitNames | None = None,
    seed: int = 0,
) -> tuple[Dataset, Dataset]:
    """Load the part of Fashion-MNIST (Zalando SE, MIT licence) that comes with the package.

    It has grey pictures of 28 x 28 in ten classes.

    Args:
        size, channels, mean, std, depth, augment: how the pictures are prepared, as in `load`.
        classes: other names for the ten classes.
        splits, seed: accepted as in `load`, for code that serves both. The sample's splits are
            fixed, so `splits` must be None and `seed` changes nothing.

    Returns:
        The first 4,000 training images and the first 1,000 test images, as two data sets.

    Example:
        >>> train, test = layers.data.sample()
        >>> train.images.shape, train.classes[1]
        ((4000, 1, 28, 28), 'Trouser')
    """
    return load(
        Path(__file__).with_name("fashion_mnist"),
        size=size,
        channels=channels,
        mean=mean,
        std=std,
        depth=depth,
        augment=augment,
        classes=_FASHION if classes is None else classes,
        splits=splits,
        seed=seed,
    )


def _read(
    path: Path,
    classes: Sequence[str] | None,
    splits: SplitNames | None,
    depth: Depth,
    options: label_file.TableOptions,
) -> RawData:
    """Find out which kind of data `path` holds, and read it."""
    with reading(path):
        if path.is_file() and path.suffix.lower() in label_file.SUFFIXES:
            return label_file.read(path, classes, splits, options)
        if options != label_file.TableOptions() and path.exists():
            raise DataError(f"columns, root and encoding are for .csv and .tsv files, not {path}")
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
                found: RawData = reader.read(path)
                return found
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


def _require_same_or_given_shape(
    path: Path, train: tuple[int, ...], test: tuple[int, ...], options: PictureOptions
) -> None:
    """Refuse training and test arrays that differ in a size that the options leave open."""
    sides_differ = options.sides is None and train[1:] != test[1:]
    if sides_differ or (options.channels is None and train[:1] != test[:1]):
        raise DataError(
            f"in {path}, training images have shape {train} and test images {test}; "
            "give size= and channels= to convert both"
        )
