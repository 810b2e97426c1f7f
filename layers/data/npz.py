"""Finds the images and labels in one of NumPy's .npz archives."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from layers.data.archive import Archive
from layers.data.errors import DataError, reading
from layers.data.preprocessing import MODES, Depth
from layers.data.raw import RawData, RawSplit, labels_of_names
from layers.data.splits import SplitNames, choose, role_of
from layers.state import Array

# The words, as regular expressions, by which the keys of the arrays are recognised.
_IMAGES, _LABELS = "x|images?|imgs?|data", "y|labels?|targets?"
_CLASSES = "classes|class_names|label_names|target_names"
_NOT_IMAGES = re.compile("mask|mean|std", re.I)
"""Keys of arrays that may be shaped like images, and are left out without an error."""
_VALUES_IN_A_CHUNK = 1 << 18


def read(
    path: Path, classes: Sequence[str] | None, splits: SplitNames | None, depth: Depth
) -> RawData:
    with reading(path), zipfile.ZipFile(path) as file:
        arrays = Archive(path, file)
        keys = [
            _keys_of_split(path, arrays, split) for split in _chosen_splits(path, arrays, splits)
        ]
        if splits is None:
            _require_no_other_images(path, arrays, keys[0][0])
        raw = [_read_split(path, arrays, *pair) for pair in keys]
        if classes is None and (key := _find_key(path, arrays, _CLASSES)):
            classes = _decoded(arrays[key].ravel()).astype(str).tolist()
            if len(set(classes)) < len(classes) == len(raw[0].labels):
                raise DataError(f"{key} in {path} has a name for each image, not for each class")
    # One set's values may all be small, so the two are judged together.
    is_16_bit = any(_is_16_bit(split.pictures) for split in raw)
    raw = [
        RawSplit(_as_pixels(images, f"{key} in {path}", is_16_bit, depth), labels)
        for (images, labels), (key, _) in zip(raw, keys)
    ]
    train, test = raw[0], raw[1] if len(raw) > 1 else None
    if test and (train.labels.dtype.kind == "U") != (test.labels.dtype.kind == "U"):
        raise DataError(f"{path} has names as labels in one set, and numbers in the other")
    from_names = train.labels.dtype.kind == "U"
    if from_names:
        names = classes = sorted(set(train.labels.tolist())) if classes is None else classes
        train = train._replace(labels=labels_of_names(train.labels.tolist(), names, path))
        test = test and test._replace(labels=labels_of_names(test.labels.tolist(), names, path))
    return RawData(train, test, classes, from_names)


def _find_key(path: Path, arrays: Mapping[str, Array], pattern: str) -> str | None:
    """The one key that matches the regular expression, in any case, or None."""
    keys = [key for key in arrays if re.fullmatch(pattern, key, re.I)]
    if len(keys) > 1:
        raise DataError(f"{path} has the arrays {keys}, which mean the same; keep one")
    return keys[0] if keys else None


def _split_of(key: str, words: str) -> str | None:
    """The split in a key: "dev" for x_dev, dev_x or devX, "" for x, and None without `words`."""
    for pattern in (rf"(?:{words})[-_ .]?(.*)", rf"(.*?)[-_ .]?(?:{words})"):
        match = re.fullmatch(pattern, key, re.I)
        if match and (not match[1] or role_of(match[1])):
            return match[1].lower()
    match = re.fullmatch(rf"(?:{words})[-_ .](.*)|(.*)[-_ .](?:{words})", key, re.I)
    return match and (match[1] or match[2] or "").lower()


def _chosen_splits(path: Path, arrays: Archive, splits: SplitNames | None) -> Sequence[str]:
    """The training split and any test split. Plain `images` and `labels` are the split ""."""
    if splits is not None:
        return [""] if splits == "none" else [name.lower() for name in splits]
    named = {_split_of(key, words) for key in arrays for words in (_IMAGES, _LABELS)}
    names = sorted(name for name in named if name is not None and (not name or role_of(name)))
    roles = {name: role_of(name) for name in names if name}
    if "train" not in roles.values() and "" in names:
        roles[""] = "train"
    elif "" in names and any(_split_of(key, _IMAGES) == "" for key in arrays):
        roles[""] = None
    if "train" not in roles.values():
        raise DataError(
            f"{path} has the arrays {list(arrays)}; expected x_train, y_train, x_test and "
            "y_test, or images and labels"
        )

    def key_of(split: str) -> str:
        found = (x for words in (_IMAGES, _LABELS) for x in arrays if _split_of(x, words) == split)
        return next(found)

    return choose(path, roles, key_of)


def _require_no_other_images(path: Path, arrays: Archive, used: str) -> None:
    """Refuse further arrays of images, which would be left out. `choose` checks known splits."""
    for key in arrays:
        split = _split_of(key, _IMAGES)
        if split == "" or role_of(split or "") or _NOT_IMAGES.search(key):
            continue
        shape = arrays.shape(key)
        if len(shape) >= 3 and (split or shape[1:] == arrays.shape(used)[1:]):
            raise DataError(
                f"{path} has {key}, of shape {shape}, which would be left out; name the splits to "
                'use, such as splits=("train", "test") or --splits train test, or "none" for '
                "arrays named images and labels"
            )


def _keys_of_split(path: Path, arrays: Archive, split: str) -> tuple[str, str]:
    """The keys of a split's images and of its labels."""
    name = re.escape(split)
    images, labels = (
        _find_key(path, arrays, rf"({words})[-_ .]?{name}|{name}[-_ .]?({words})")
        for words in (_IMAGES, _LABELS)
    )
    if images is None or labels is None:
        lacking = "labels" if images else "images"
        raise DataError(
            f"{path} has no {lacking} for {images or labels or repr(split)}, only {list(arrays)}"
        )
    return images, labels


def _read_split(path: Path, arrays: Archive, images_key: str, labels_key: str) -> RawSplit:
    where = f"{images_key} in {path}"
    images = _channels_first(arrays[images_key], where)
    labels = _labels(arrays[labels_key], f"{labels_key} in {path}")
    if len(images) != len(labels):
        raise DataError(f"{where} has {len(images)} images, and {labels_key} {len(labels)} labels")
    return RawSplit(images, labels)


def _channels_first(images: Array, where: str) -> Array:
    """The images as (N, C, H, W)."""
    if images.size and images.ndim == 3:
        return images[:, None]
    if images.size and images.ndim == 4:
        first, last = images.shape[1] in MODES, images.shape[3] in MODES
        if first and last:
            raise DataError(
                f"{where} has shape {images.shape}, whose channels could come first or last; "
                "give layers.data.Dataset the array as (N, C, H, W)"
            )
        if first or last:
            return images if first else images.transpose(0, 3, 1, 2)
    raise DataError(
        f"{where} has shape {images.shape}; expected (N, H, W), (N, H, W, C) or (N, C, H, W), "
        "with 1, 3 or 4 channels"
    )


def _is_16_bit(images: Array) -> bool:
    """Whether the images are 16-bit integers of which some do not fit in 8 bits."""
    return images.dtype.kind in "iu" and images.itemsize == 2 and bool(images.max() > 255)


def _as_pixels(images: Array, where: str, is_16_bit: bool, depth: Depth) -> Array:
    """The images as uint8, or as uint16 if they have more levels and `depth` allows that."""
    if images.dtype.kind not in "buif":
        raise DataError(f"{where} holds {images.dtype}; expected numbers")
    low, high = images.min(), images.max()
    if images.dtype.kind in "bf" and 0 <= low <= high <= 1:
        if depth != 8 and not _has_8_bits(images):
            return np.ascontiguousarray(np.rint(images * np.array([65535], np.float32)), np.uint16)
        images = np.rint(images * np.float32(255))
    elif is_16_bit and images.itemsize == 2 and images.dtype.kind in "iu" and low >= 0:
        if depth != 8:
            return np.ascontiguousarray(images, np.uint16)
        images = np.rint(images * np.float32(255 / 65535))
    elif not 0 <= low <= high <= 255 or not _is_whole(images):
        raise DataError(
            f"{where} has {images.dtype} values from {low} to {high}; expected whole numbers "
            "from 0 to 255, fractions from 0 to 1, or uint16"
        )
    return np.ascontiguousarray(images, np.uint8)


def _has_8_bits(fractions: Array) -> bool:
    """Whether all are multiples of 1 / 255, but for their type's rounding."""
    # float16 is off by up to 2**-12 below 1, which is 0.062 of a level.
    slack = 0.07 if fractions.itemsize == 2 else 1e-3
    flat = fractions.ravel("K")
    for start in range(0, len(flat), _VALUES_IN_A_CHUNK):
        levels = flat[start : start + _VALUES_IN_A_CHUNK].astype(np.float32) * 255
        if np.abs(levels - np.rint(levels)).max() > slack:
            return False
    return True


def _decoded(values: Array) -> Array:
    """The array with any byte strings decoded as UTF-8."""
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values


def _labels(labels: Array, where: str) -> Array:
    """N integers or N names, from a vector, a column or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return _decoded(labels)
    if labels.dtype.kind in "buif" and _is_whole(labels):
        if labels.ndim == 1:
            if labels.size and max(int(labels.max()), -int(labels.min())) >= 2**63:
                return labels.astype(str)  # ids beyond int64 become names
            return labels.astype(np.int64)
        if labels.ndim == 2 and (labels >= 0).all() and (labels.sum(axis=1) == 1).all():
            return np.asarray(labels.argmax(axis=1))
    raise DataError(
        f"{where} is {labels.dtype} of shape {labels.shape}; expected one whole number, name or "
        "one-hot row for each image"
    )


def _is_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool(
        (np.isfinite(values) & (values == np.rint(values))).all()
    )
