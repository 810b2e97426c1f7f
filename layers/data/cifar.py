"""Reads the binary versions of CIFAR-10 and CIFAR-100."""

import math
import re
from pathlib import Path

import numpy as np

from layers.data.errors import DataError, reading, require_readable_size
from layers.data.parts import Part, Parts

_SHAPE = 3, 32, 32
_BATCH = re.compile(r"data_batch_\d+\.bin")
_NAMES_BYTES = 1 << 20


def is_in(folder: Path) -> bool:
    files = _files(folder)
    return any(map(_BATCH.fullmatch, files)) or {"train.bin", "test.bin"} <= files.keys()


def read(folder: Path) -> Parts:
    files = _files(folder)
    if count := sum(1 for name in files if _BATCH.fullmatch(name)):
        train = [f"data_batch_{number + 1}.bin" for number in range(count)]
        test, names, label_bytes = "test_batch.bin", "batches.meta.txt", 1
    else:
        train, test, names, label_bytes = ["train.bin"], "test.bin", "fine_label_names.txt", 2
    if missing := [name for name in (*train, test) if name not in files]:
        raise DataError(f"{folder} has CIFAR files, but not {', '.join(missing)}")
    classes = _class_names(files.get(names), count=100 if label_bytes == 2 else 10)

    def joined(*wanted: str) -> Part:
        parts = [_read_file(files[name], label_bytes, len(classes)) for name in wanted]
        return Part(*map(np.concatenate, zip(*parts)))

    return Parts(joined(*train), joined(test), classes)


def _files(folder: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in folder.iterdir() if path.is_file()}


def _class_names(path: Path | None, count: int) -> list[str]:
    if path is None:
        return list(map(str, range(count)))
    with reading(path):
        if path.stat().st_size > _NAMES_BYTES:
            raise DataError(f"{path} is too large to hold the names of {count} classes")
        names = list(filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())))
    if not 0 < len(names) <= count:
        raise DataError(f"{path} has {len(names)} names for {count} classes; expected one a line")
    return names


def _read_file(path: Path, label_bytes: int, class_count: int) -> Part:
    """A record is the label, after the coarse one in CIFAR-100, and then the pixels."""
    with reading(path):
        nbytes, record = path.stat().st_size, label_bytes + math.prod(_SHAPE)
        require_readable_size(path, nbytes)
        if not nbytes or nbytes % record:
            raise DataError(
                f"{path} is damaged: its {nbytes:,} bytes are not whole records of {record:,}"
            )
        records = np.fromfile(path, np.uint8).reshape(-1, record)
    labels = records[:, label_bytes - 1]
    if labels.max() >= class_count:
        raise DataError(f"{path} has the label {labels.max()}, but there are {class_count} classes")
    return Part(records[:, label_bytes:].reshape(-1, *_SHAPE), labels)
