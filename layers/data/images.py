"""A reader's pictures at one shape: in memory if they fit, or else streamed batch by batch."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from layers.data.errors import DataError, allocating, reading
from layers.data.preprocessing import (
    MODES,
    Depth,
    PerChannel,
    Region,
    Size,
    channels_of,
    checked_mean_and_std,
    chosen_depth,
    decode,
    height_and_width,
    mode_for,
    resize_and_crop,
    resize_and_crop_16,
)
from layers.data.threads import core_count, for_each, in_threads
from layers.state import Array

Shape = tuple[int, int, int]
Result = TypeVar("Result")
SizeCheck = Callable[[str, tuple[int, int]], None]
"""Gets the path of each picture that is decoded, and its upright width and height. It may raise."""

MAX_BYTES_IN_MEMORY = 512 << 20
"""A set that would take more, once decoded and resized, is streamed."""
_SAMPLE_COUNT = 256
"""The pictures from which a folder's size, and a streamed set's mean and std, are estimated."""
_PROBE_COUNT = 8
"""The files of a streamed set whose depth is checked at once, to fail early at little cost."""
_BYTES_IN_A_CHUNK = 4 << 20
_FILES_IN_A_CHUNK = 256
"""The files that one thread adds up. Checkpoints hold the checksum, so this must not change."""
_LONGEST_KEPT_SIDE, _LONGEST_CHOSEN_SIDE = 512, 128
"""Pictures of one size keep it up to the first. Others become squares of at most the second."""


class DeeperPictureError(DataError):
    """A picture has more than 8 bits, in a set that was taken to have only 8-bit ones."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} has more than 8 bits, and the pictures that were sampled have not; "
            "choose with depth=16 or depth=8 (--depth)"
        )


class LazyArray:
    """Like an array with a row for each of its `sources`, which makes the rows it is asked for."""

    def __init__(self, sources: Array, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.sources, self.shape, self.dtype = sources, (len(sources), *shape), np.dtype(dtype)
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> Iterator[Array]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, tuple):
            raise DataError("streamed images take one index, for the sample: write images[i][c]")
        chosen = np.arange(len(self))[index]
        return self.read(chosen.ravel(), [None] * chosen.size).reshape(
            chosen.shape + self.shape[1:]
        )

    def read(self, samples: Array, regions: Sequence[Region | None]) -> Array:
        """The rows of these samples, each made from that region of its full source."""
        with allocating(shape := (len(samples), *self.shape[1:])):
            result = np.empty(shape, self.dtype)

            def make(position: int) -> None:
                result[position] = self._row(samples[position], regions[position])

            # Sources that are arrays are small pictures, for which threads would only contend.
            for_each(make, len(samples), in_parallel=self.sources.ndim == 1)
        return result

    def _row(self, sample: int, region: Region | None) -> Array:
        raise NotImplementedError


class LazyImages(LazyArray):
    """Like an (N, C, H, W) array that decodes and resizes the pictures it is asked for.

    Its `sources` are N paths, or an array of another shape. With a `depth` of "auto" it is uint8,
    and a file of more than 8 bits raises `DeeperPictureError`.
    """

    def __init__(
        self, pictures: Array, shape: Shape, depth: Depth, check: SizeCheck | None = None
    ) -> None:
        mode_for(shape[0])  # which checks the number of channels
        super().__init__(pictures, shape, np.uint16 if depth == 16 else np.uint8)
        self._shape, self._depth, self._check = shape, depth, check

    def _row(self, sample: int, region: Region | None) -> Array:
        source = self.sources[sample]
        if self.sources.ndim == 1:
            picture = decode(source, 8) if self._depth == 8 else decode(source)
            if self._check:
                self._check(source, picture.size)
            if picture.mode == "F" and self._depth != 16:
                raise DeeperPictureError(source)
        elif self._depth == 16 and source.dtype == np.uint16:
            return resize_and_crop_16(source, *self._shape, region)
        else:
            picture = as_picture(source)
        convert = resize_and_crop_16 if self._depth == 16 else resize_and_crop
        return convert(picture, *self._shape, region)


def with_shape(
    pictures: Array,
    shape: Shape,
    depth: Depth,
    *,
    stream: bool = False,
    check: SizeCheck | None = None,
) -> Array | LazyImages:
    """The pictures at `shape`, (C, H, W): as an array, or as LazyImages if that is too large.

    With `stream`, any that need decoding or resizing stay lazy, so the full pictures are at hand.
    """
    images = LazyImages(pictures, shape, depth, check)
    has_size = pictures.dtype == images.dtype and pictures.shape[2:] == shape[1:]
    if has_size and pictures.shape[1] == shape[0]:
        return pictures
    if has_size and (pictures.shape[1], shape[0]) == (1, 3):
        return np.broadcast_to(pictures, images.shape)
    nbytes = math.prod(images.shape) * images.dtype.itemsize
    if not stream and nbytes <= MAX_BYTES_IN_MEMORY:
        return images[:]
    if depth == "auto" and pictures.ndim == 1:
        _probe_depth(pictures)
    return images


def at_their_depth(make: Callable[[Depth], Result], depth: Depth) -> Result:
    """`make(depth)`, or `make(16)` if that meets a picture of more than 8 bits.

    Assuming 8 bits and starting again spares ordinary sets an extra pass over their files.
    """
    with suppress(DeeperPictureError):
        return make(depth)
    return make(16)


def _probe_depth(paths: Array) -> None:
    """Raise `DeeperPictureError` now, if a few of the files to stream show that it would."""
    for path in paths[:: math.ceil(len(paths) / _PROBE_COUNT)]:
        if _is_deep(_mode_of(path)):
            raise DeeperPictureError(path)


class PictureOptions:
    """The options of `load` and `load_masks` that say how pictures are prepared, checked."""

    def __init__(
        self,
        size: Size | None,
        channels: int | None,
        mean: PerChannel | None,
        std: PerChannel | None,
        depth: Depth | None,
    ) -> None:
        self.sides = None if size is None else height_and_width(size)
        if channels is not None:
            mode_for(channels)  # which checks it
        self.channels, self.depth = channels, chosen_depth(depth, size, channels, mean, std)
        self._mean, self._std = 0 if mean is None else mean, 1 if std is None else std

    def shape_and_depth(self, train: Array, seed: int) -> tuple[Shape, Depth]:
        """Those that were given, and otherwise those that suit the training pictures."""
        sides, channels, depth = self.sides, self.channels, self.depth
        if sides is None or channels is None:
            own, depth = _default_shape_and_depth(train, seed, depth)
            sides, channels = sides or own[1:], channels or own[0]
        checked_mean_and_std(self._mean, self._std, channels)  # now, and not after all the decoding
        return (int(channels), *sides), depth


def _default_shape_and_depth(pictures: Array, seed: int, depth: Depth) -> tuple[Shape, Depth]:
    """The shape of an array or, for files, a size that suits a sample, in colour if any is.

    A `depth` of "auto" becomes 16 if a picture of more than 8 bits turns up on the way.
    """
    if pictures.ndim > 1:
        return (pictures.shape[1], pictures.shape[2], pictures.shape[3]), depth

    def describe(path: str) -> tuple[int, int, int, bool]:
        """A picture's channels, height and width, and whether it has more than 8 bits."""
        picture = decode(path, depth)
        return channels_of(picture), picture.height, picture.width, picture.mode == "F"

    described = np.array(list(in_threads(describe, pictures[sample_indices(len(pictures), seed)])))
    channels, sizes, is_deep = int(described[:, 0].max()), described[:, 1:3], described[:, 3].any()
    if channels == 1:  # one colour picture outside the sample must not lose its colour
        for mode in map(_mode_of, pictures):
            is_deep |= _is_deep(mode)
            if Image.getmodebase(mode) != "L":
                channels = 3
                break
    depth = 16 if is_deep and depth == "auto" else depth
    if (sizes == sizes[0]).all() and sizes.max() <= _LONGEST_KEPT_SIDE:
        return (channels, int(sizes[0, 0]), int(sizes[0, 1])), depth
    side = min(int(np.median(sizes.min(axis=1))), _LONGEST_CHOSEN_SIDE)
    return (channels, side, side), depth


def checksum(images: Array | LazyArray, sample: Array | None = None) -> int:
    """A CRC-32 of the pixels of a `sample`, or of all that the images are made from."""
    if sample is None and isinstance(images, LazyArray):
        images = images.sources
        if images.ndim == 1:
            groups = np.split(images, range(_FILES_IN_A_CHUNK, len(images), _FILES_IN_A_CHUNK))
            return zlib.crc32(np.array(list(in_threads(_checksum_of_files, groups)), "<u4").data)
    result = 0
    for chunk in chunks(images, sample):
        result = zlib.crc32(np.ascontiguousarray(chunk).data, result)
    return result


def chunks(images: Array | LazyArray, sample: Array | None = None) -> Iterator[Array]:
    """All images, or those at the indices in `sample`, a few at a time.

    A chunk has at least one image for each decoding thread.
    """
    count = max(_BYTES_IN_A_CHUNK // math.prod(images.shape[1:]), core_count())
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


def sample_indices(count: int, seed: int = 0) -> Array:
    """Up to `_SAMPLE_COUNT` random indices below `count`, sorted."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:_SAMPLE_COUNT])


def _mode_of(path: str) -> str:
    """A picture's Pillow mode, from its header alone, which is quick enough for every file."""
    with reading(Path(path)), Image.open(path) as picture:
        return picture.mode


def _is_deep(mode: str) -> bool:
    """Whether a Pillow mode has more than 8 bits a channel: I, I;16 and its kin, or F."""
    return mode[0] in "IF"


def as_picture(pixels: Array) -> Image.Image:
    channels, height, width = pixels.shape
    return Image.frombytes(MODES[channels], (width, height), pixels.transpose(1, 2, 0).tobytes())
