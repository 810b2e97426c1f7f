"""A reader's pictures at one shape: held in memory if they are few, or else made on demand."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

import cudnnwrap as cw
from layers.data.errors import DataError, reading
from layers.data.preprocessing import MODES, channels_of, decode, fitted, mode_for
from layers.state import Array

Shape = tuple[int, int, int]
Result = TypeVar("Result")

HELD_BYTES = 512 << 20
_SAMPLE_COUNT = 256
_LONGEST_KEPT_SIDE, _LONGEST_CHOSEN_SIDE = 512, 128
_THREADS = min(os.cpu_count() or 1, 8)


class LazyImages:
    """Like a uint8 (N, C, H, W) array that decodes and resizes the pictures it is asked for."""

    dtype, ndim = np.dtype(np.uint8), 4

    def __init__(self, pictures: Array, shape: Shape) -> None:
        mode_for(shape[0])
        self._pictures, self.shape = pictures, (len(pictures), *shape)

    def __len__(self) -> int:
        return len(self._pictures)

    def __iter__(self) -> Iterator[Array]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, tuple):
            raise DataError("streamed images take one index, for the sample: write images[i][c]")
        chosen = np.arange(len(self))[index]
        result = np.empty((chosen.size, *self.shape[1:]), np.uint8)
        pictures = (self._pictures[number] for number in chosen.flat)
        if self._pictures.ndim == 1:
            each = _in_threads(lambda path: fitted(decode(path), *self.shape[1:]), pictures)
        else:  # small pictures, for which threads would only contend
            each = (fitted(_as_picture(pixels), *self.shape[1:]) for pixels in pictures)
        for place, pixels in enumerate(each):
            result[place] = pixels
        return result.reshape(chosen.shape + self.shape[1:])


def at_shape(pictures: Array, shape: Shape) -> Array | LazyImages:
    if pictures.shape[1:] in (shape, (1, *shape[1:])) and shape[0] in (3, pictures.shape[1]):
        same = pictures.shape[1] == shape[0]
        return pictures if same else np.broadcast_to(pictures, (len(pictures), *shape))
    images = LazyImages(pictures, shape)
    return images[:] if math.prod(images.shape) <= HELD_BYTES else images


def natural_shape(pictures: Array, seed: int) -> Shape:
    """That of an array. For files, a size that suits a sample, and colour if any has it."""
    if pictures.ndim > 1:
        return pictures.shape[1], pictures.shape[2], pictures.shape[3]
    shapes = np.array(list(_in_threads(_shape_of, pictures[sample_of(len(pictures), seed)])))
    has_colour = shapes[:, 0].max() > 1 or any(map(_has_colour, pictures))
    channels, sizes = 3 if has_colour else 1, shapes[:, 1:]
    if (sizes == sizes[0]).all() and sizes.max() <= _LONGEST_KEPT_SIDE:
        return channels, int(sizes[0, 0]), int(sizes[0, 1])
    side = min(int(np.median(sizes.min(axis=1))), _LONGEST_CHOSEN_SIDE)
    return channels, side, side


def sample_of(count: int, seed: int = 0) -> Array:
    """A bounded number of indices below `count`."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:_SAMPLE_COUNT])


def _shape_of(path: str) -> Shape:
    picture = decode(path)
    return channels_of(picture), picture.height, picture.width


def _has_colour(path: str) -> bool:
    """From the header alone, since all of a large folder may be asked."""
    with reading(Path(path)), Image.open(path) as picture:
        return Image.getmodebase(picture.mode) != "L"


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
