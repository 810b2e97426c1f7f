"""Finds the images and labels in one of NumPy's .npz archives."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from layers.data.archive import Archive
from layers.data.errors import DataError, reading
from layers.data.parts import Part, Parts, numbered
from layers.data.preprocessing import MODES
from layers.state import Array

_IMAGES, _LABELS = "x|images?|imgs?|data", "y|labels?|targets?"
_TRAIN, _TESTS = "train(ing)?", ("test(ing)?", "val(id|idation)?")
_CLASSES = "classes|class_names|label_names"


def read(path: Path, classes: Sequence[str] | None) -> Parts:
    with reading(path), zipfile.ZipFile(path) as file:
        arrays = Archive(path, file)
        train = _part(path, arrays, _TRAIN) or _part(path, arrays, "")
        if train is None:
            raise DataError(
                f"{path} has the arrays {list(arrays)}; expected x_train, y_train, x_test and "
                "y_test, or images and labels"
            )
        test = next(filter(None, (_part(path, arrays, split) for split in _TESTS)), None)
        if classes is None and (key := _key(path, arrays, _CLASSES)):
            classes = arrays[key].astype(str).ravel().tolist()
    if test and (train.labels.dtype.kind == "U") != (test.labels.dtype.kind == "U"):
        raise DataError(f"{path} has names as labels in one set, and numbers in the other")
    if train.labels.dtype.kind == "U":
        names = classes = sorted(set(train.labels.tolist())) if classes is None else classes
        train = train._replace(labels=numbered(train.labels.tolist(), names, path))
        test = test and test._replace(labels=numbered(test.labels.tolist(), names, path))
    return Parts(train, test, classes)


def _key(path: Path, arrays: Mapping[str, Array], pattern: str) -> str | None:
    keys = [key for key in arrays if re.fullmatch(pattern, key, re.I)]
    if len(keys) > 1:
        raise DataError(f"{path} has the arrays {keys}, which mean the same; keep one")
    return keys[0] if keys else None


def _part(path: Path, arrays: Mapping[str, Array], split: str) -> Part | None:
    images_key, labels_key = (
        _key(path, arrays, rf"({words})[-_]?{split}|{split}[-_]?({words})")
        for words in (_IMAGES, _LABELS)
    )
    if images_key is None and labels_key is None:
        return None
    if images_key is None or labels_key is None:
        lacking = "labels" if images_key else "images"
        raise DataError(
            f"{path} has no {lacking} for {images_key or labels_key}, only {list(arrays)}"
        )
    where = f"{images_key} in {path}"
    images = _as_bytes(_channels_first(arrays[images_key], where), where)
    labels = _labels(arrays[labels_key], f"{labels_key} in {path}")
    if len(images) != len(labels):
        raise DataError(f"{where} has {len(images)} images, and {labels_key} {len(labels)} labels")
    return Part(images, labels)


def _channels_first(images: Array, where: str) -> Array:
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


def _as_bytes(images: Array, where: str) -> Array:
    if images.dtype.kind not in "buif":
        raise DataError(f"{where} holds {images.dtype}; expected numbers")
    low, high = images.min(), images.max()
    if images.dtype.kind in "bf" and 0 <= low <= high <= 1:
        images = np.rint(images * np.float32(255))
    elif not 0 <= low <= high <= 255 or not _is_whole(images):
        raise DataError(
            f"{where} has {images.dtype} values from {low} to {high}; expected whole numbers "
            "from 0 to 255, or fractions from 0 to 1"
        )
    return np.ascontiguousarray(images, np.uint8)


def _labels(labels: Array, where: str) -> Array:
    """N integers or N names."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind in "buif" and _is_whole(labels):
        if labels.ndim == 1:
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
