"""Reads IDX files, the format of MNIST and its kin."""

import gzip
import math
import os
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from layers.data.errors import MAX_FILE_BYTES, DataError, reading
from layers.data.raw import RawData, RawSplit
from layers.state import Array

_UNSIGNED_BYTES = b"\0\0\x08"
"""How an IDX file of uint8 starts. The fourth byte is its number of axes."""
_CHUNK_BYTES = 1 << 24
_TRUSTED_BYTES = 48 << 20
"""A larger file is measured before it is read, so that a false header costs no memory."""


def is_in(folder: Path) -> bool:
    """Whether the folder has any file that is named like one of MNIST's."""
    return any(_matching(folder, "train|t10k|test", "images|labels"))


def read(folder: Path) -> RawData:
    return RawData(_read_split(folder, "train"), _read_split(folder, "test"))


def _read_split(folder: Path, split: str) -> RawSplit:
    paths = [_find(folder, split, content) for content in ("images", "labels")]
    images, labels = map(_read_file, paths)
    if images.ndim != 3 or labels.shape != images.shape[:1]:
        raise DataError(
            f"{paths[0]} has shape {images.shape} and {paths[1].name} {labels.shape}; "
            "expected (N, H, W) images and N labels"
        )
    return RawSplit(images[:, None], labels)


def _matching(folder: Path, splits: str, contents: str) -> list[Path]:
    """The IDX files whose names match the regular expressions `splits` and `contents`."""
    pattern = rf"(?!\.)(.*[-_.])?({splits})[-_.]({contents})[-_.]idx\d[-_.]ubyte(\.gz)?"
    named = (path for path in folder.iterdir() if re.fullmatch(pattern, path.name, re.I))
    return sorted(filter(Path.is_file, named))


def _find(folder: Path, split: str, content: str) -> Path:
    """The one file of a `split` ("train" or "test") and a `content` ("images" or "labels")."""
    words = "train" if split == "train" else "t10k|test"
    files = _matching(folder, words, content)
    # A file and its packed original are often both there, and count as one.
    different = {re.sub(r"\.gz$|[-_.]", "", path.name.lower()) for path in files}
    if len(different) > 1:
        names = ", ".join(path.name for path in files)
        raise DataError(f"{folder} has several sets of {split} {content} ({names}); keep one in it")
    if not files:
        usual = f"{words.split('|')[0]}-{content}-idx{3 if content == 'images' else 1}-ubyte"
        raise DataError(f"{folder} has no {split} {content}: expected {usual}, or that with .gz")
    return files[0]


def _read_file(path: Path) -> Array:
    with reading(path), open(path, "rb") as raw:
        # Browsers unpack a download and keep its name, so the name says nothing.
        packed = raw.peek(2)[:2] == b"\x1f\x8b"
        return _parse(gzip.GzipFile(fileobj=raw) if packed else raw, path)


def _parse(file: Any, path: Path) -> Array:
    """The array in an open IDX file, which must be exactly as long as its header claims."""
    magic = file.read(4)
    if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or not 1 <= magic[3] <= 4:
        raise DataError(f"{path} is no IDX file of unsigned bytes: it starts with {magic!r}")
    shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
    size = math.prod(shape)
    if not 0 < size <= MAX_FILE_BYTES:
        raise DataError(f"{path} claims shape {shape}; it must hold from 1 byte to 8 GiB")

    def require_size(held: int) -> None:
        if held != size:
            holds = "more" if held > size else f"only {held:,}"
            raise DataError(
                f"{path} claims shape {shape}, which is {size:,} bytes, and holds {holds}"
            )

    if size > _TRUSTED_BYTES:
        start, packed = file.tell(), isinstance(file, gzip.GzipFile)
        end = file.seek(start + size + 1) if packed else file.seek(0, os.SEEK_END)
        require_size(end - start)
        file.seek(start)
    data = bytearray()  # read one byte too many, to notice a file that is longer than it claims
    while len(data) <= size and (chunk := file.read(min(size + 1 - len(data), _CHUNK_BYTES))):
        data += chunk
    require_size(len(data))
    return np.frombuffer(data, np.uint8).reshape(shape)
