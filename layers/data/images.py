"""A reader's pictures at one shape: held in memory if they are few, or else made on demand."""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

import cudnnwrap as cw
from layers.data.errors import DataError, allocating, reading
from layers.data.preprocessing import MODES, Depth, channels_of, decode, fitted, fitted_16, mode_for
from layers.state import Array

Shape = tuple[int, int, int]
Result = TypeVar("Result")

HELD_BYTES = 512 << 20
_SAMPLE_COUNT, _PROBE_COUNT = 256, 8
_BYTES_IN_A_PIECE = 4 << 20
_FILES_IN_A_PIECE = 256
_LONGEST_KEPT_SIDE, _LONGEST_CHOSEN_SIDE = 512, 128
_THREADS = min(os.cpu_count() or 1, 8)


class DeeperPictureError(DataError):
    """A picture has more than 8 bits, in a set that was taken to have none such."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} has more than 8 bits, and the pictures that were sampled have not; "
            "choose with depth=16 or depth=8 (--depth)"
        )


class LazyImages:
    """Like an (N, C, H, W) array that decodes and resizes the pictures it is asked for.

    With a `depth` of "auto" it is uint8, and a deeper file raises `DeeperPictureError`.
    """

    ndim = 4

    def __init__(self, pictures: Array, shape: Shape, depth: Depth) -> None:
        mode_for(shape[0])
        self.sources, self.shape, self._depth = pictures, (len(pictures), *shape), depth
        self.dtype = np.dtype(np.uint16 if depth == 16 else np.uint8)

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> Iterator[Array]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, tuple):
            raise DataError("streamed images take one index, for the sample: write images[i][c]")
        chosen = np.arange(len(self))[index]
        pictures = (self.sources[number] for number in chosen.flat)
        if self.sources.ndim == 1:
            each = _in_threads(self._from_file, pictures)
        else:  # small pictures, for which threads would only contend
            each = map(self._from_array, pictures)
        with allocating(shape := (chosen.size, *self.shape[1:])):
            result = np.empty(shape, self.dtype)
            for place, pixels in enumerate(each):
                result[place] = pixels
        return result.reshape(chosen.shape + self.shape[1:])

    def _from_file(self, path: str) -> Array:
        picture = decode(path, 8) if self._depth == 8 else decode(path)
        if self._depth == 16:
            return fitted_16(picture, *self.shape[1:])
        if picture.mode == "F":
            raise DeeperPictureError(path)
        return fitted(picture, *self.shape[1:])

    def _from_array(self, pixels: Array) -> Array:
        if self._depth == 16:
            deep = pixels if pixels.dtype == np.uint16 else _as_picture(pixels)
            return fitted_16(deep, *self.shape[1:])
        return fitted(_as_picture(pixels), *self.shape[1:])


def at_shape(pictures: Array, shape: Shape, depth: Depth) -> Array | LazyImages:
    images = LazyImages(pictures, shape, depth)
    has_size = pictures.dtype == images.dtype and pictures.shape[2:] == shape[1:]
    if has_size and pictures.shape[1] == shape[0]:
        return pictures
    if has_size and (pictures.shape[1], shape[0]) == (1, 3):
        return np.broadcast_to(pictures, images.shape)
    return images[:] if math.prod(images.shape) * images.dtype.itemsize <= HELD_BYTES else images


def probe_depth(images: Array | LazyImages) -> None:
    """Raises `DeeperPictureError` now, if a few of the streamed pictures show that it would."""
    if isinstance(images, LazyImages) and images.sources.ndim == 1:
        for path in images.sources[:: math.ceil(len(images) / _PROBE_COUNT)]:
            if _mode_of(path)[0] in "IF":
                raise DeeperPictureError(path)


def natural_form(pictures: Array, seed: int, depth: Depth) -> tuple[Shape, Depth]:
    """The shape of an array. For files, a size that suits a sample, and colour if any has it.

    A `depth` of "auto" becomes 16 if a deeper picture turns up on the way.
    """
    if pictures.ndim > 1:
        return (pictures.shape[1], pictures.shape[2], pictures.shape[3]), depth

    def form_of(path: str) -> tuple[int, int, int, bool]:
        picture = decode(path, depth)
        return channels_of(picture), picture.height, picture.width, picture.mode == "F"

    forms = np.array(list(_in_threads(form_of, pictures[sample_of(len(pictures), seed)])))
    channels, sizes, is_deep = int(forms[:, 0].max()), forms[:, 1:3], forms[:, 3].any()
    for mode in map(_mode_of, pictures if channels == 1 else ()):
        is_deep |= mode[0] in "IF"
        if Image.getmodebase(mode) != "L":
            channels = 3
            break
    depth = 16 if is_deep and depth == "auto" else depth
    if (sizes == sizes[0]).all() and sizes.max() <= _LONGEST_KEPT_SIDE:
        return (channels, int(sizes[0, 0]), int(sizes[0, 1])), depth
    side = min(int(np.median(sizes.min(axis=1))), _LONGEST_CHOSEN_SIDE)
    return (channels, side, side), depth


def checksum(images: Array | LazyImages, sample: Array | None = None) -> int:
    """A CRC-32 of the pixels of a `sample`, or of all that the images are made from."""
    if sample is None and isinstance(images, LazyImages):
        images = images.sources
        if images.ndim == 1:
            groups = np.split(images, range(_FILES_IN_A_PIECE, len(images), _FILES_IN_A_PIECE))
            return zlib.crc32(np.array(list(_in_threads(_checksum_of_files, groups)), "<u4").data)
    result = 0
    for piece in pieces(images, sample):
        result = zlib.crc32(np.ascontiguousarray(piece).data, result)
    return result


def pieces(images: Array | LazyImages, sample: Array | None = None) -> Iterator[Array]:
    """All images, or a `sample`, a few at a time. There is one for each thread at least."""
    count = max(_BYTES_IN_A_PIECE // math.prod(images.shape[1:]), _THREADS)
    for start in range(0, len(images if sample is None else sample), count):
        some = slice(start, start + count)
        yield images[some if sample is None else sample[some]]


def _checksum_of_files(paths: Array) -> int:
    result = 0
    for path in paths:
        with reading(Path(path)), open(path, "rb", buffering=0) as file:
            while content := file.read(1 << 16):
                result = zlib.crc32(content, result)
    return result


def sample_of(count: int, seed: int = 0) -> Array:
    """A bounded number of indices below `count`."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:_SAMPLE_COUNT])


def _mode_of(path: str) -> str:
    """From the header alone, since all of a large folder may be asked."""
    with reading(Path(path)), Image.open(path) as picture:
        return picture.mode


def _as_picture(pixels: Array) -> Image.Image:
    channels, height, width = pixels.shape
    return Image.frombytes(MODES[channels], (width, height), pixels.transpose(1, 2, 0).tobytes())


def _in_threads(function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
    """`map`, in parallel, since Pillow decodes without the interpreter's lock."""
    pool = cw.ThreadExecutor(_THREADS, "layers-decode")
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
