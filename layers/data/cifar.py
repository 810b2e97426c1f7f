"""Reads the binary versions of CIFAR-10 and CIFAR-100."""

import math
import re
from pathlib import Path

import numpy as np

from layers.data.errors import DataError, reading, require_readable_size
from layers.data.raw import RawData, RawSplit

_SHAPE = 3, 32, 32
_BATCH = re.compile(r"data_batch_\d+\.bin")
_MAX_NAMES_FILE_BYTES = 1 << 20


def is_in(folder: Path) -> bool:
    """Whether the folder has files of CIFAR-10 or CIFAR-100."""
    files = _files(folder)
    return any(map(_BATCH.fullmatch, files)) or {"train.bin", "test.bin"} <= files.keys()


def read(folder: Path) -> RawData:
    files = _files(folder)
    count = sum(1 for name in files if _BATCH.fullmatch(name))
    if count:  # CIFAR-10
        train = [f"data_batch_{number + 1}.bin" for number in range(count)]
        test, names, label_bytes = "test_batch.bin", "batches.meta.txt", 1
    else:  # CIFAR-100
        train, test, names, label_bytes = ["train.bin"], "test.bin", "fine_label_names.txt", 2
    if missing := [name for name in (*train, test) if name not in files]:
        raise DataError(f"{folder} has CIFAR files, but not {', '.join(missing)}")
    classes = _class_names(files.get(names), count=100 if label_bytes == 2 else 10)

    def joined(*wanted: str) -> RawSplit:
        batches = [_read_file(files[name], label_bytes, len(classes)) for name in wanted]
        return RawSplit(*map(np.concatenate, zip(*batches)))

    return RawData(joined(*train), joined(test), classes)


def _files(folder: Path) -> dict[str, Path]:
    """The folder's files, by their names in lower case."""
    return {path.name.lower(): path for path in folder.iterdir() if path.is_file()}


def _class_names(path: Path | None, count: int) -> list[str]:
    """The names in a text file, one a line, or else the numbers below `count`."""
    if path is None:
        return list(map(str, range(count)))
    with reading(path):
        if path.stat().st_size > _MAX_NAMES_FILE_BYTES:
            raise DataError(f"{path} is too large to hold the names of {count} classes")
        names = list(filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())))
    if not 0 < len(names) <= count:
        raise DataError(f"{path} has {len(names)} names for {count} classes; expected one a line")
    return names


def _read_file(path: Path, label_bytes: int, class_count: int) -> RawSplit:
    """Read records of a label and then the pixels. CIFAR-100 has a coarse label first."""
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
    return RawSplit(records[:, label_bytes:].reshape(-1, *_SHAPE), labels)
