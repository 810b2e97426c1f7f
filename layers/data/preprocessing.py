"""From a picture to a network's input: channels, size and normalisation."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

import cudnnwrap as cw
from layers.data.errors import DataError
from layers.state import Array

Picture = Image.Image | str | os.PathLike[str]
PerChannel = float | Sequence[float]
Size = int | Sequence[int]
Depth = Literal[8, 16, "auto"]
Region = Callable[[int, int], tuple[float, float, float, float]]
"""From a picture's width and height to the part of it to keep: left, top, right and bottom."""

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""Pillow's mode for each number of channels."""
_LONGEST_SIDE = 8192
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The weights with which Pillow makes grey of RGB."""


def preprocess(
    image: Picture,
    *,
    size: Size | None = None,
    channels: int | None = None,
    mean: PerChannel = 0,
    std: PerChannel = 1,
    depth: Depth | None = None,
) -> Array:
    """Prepare one picture exactly as a batch of a data set with these options would hold it.

    To match a data set, pass it `**dataset.preprocessing`.

    Args:
        image: a PIL image, or the path of a picture.
        size: a side or (height, width). The picture is resized to cover it, and cut to its centre.
            By default it keeps its size.
        channels: 1 for grey, 3 for RGB, 4 for RGBA; by default 1 if it is grey, and else 3.
        mean, std: of pixels from 0 to 1, as one number or one for each channel.
        depth: 8 or 16 bits a channel, or "auto" for the picture's own. That is the default, except
            with a data set's `preprocessing`, which names no depth if it is 8.

    Returns:
        `(pixels - mean) / std` of pixels from 0 to 1, as a float32 array of shape (C, H, W).

    Example:
        >>> from PIL import Image
        >>> layers.data.preprocess(Image.new("RGB", (40, 30), "red"), size=1).tolist()
        [[[1.0]], [[0.0]], [[0.0]]]
    """
    sides = None if size is None else height_and_width(size)
    depth = chosen_depth(depth, size, channels, mean, std)
    picture = decode(image, depth)
    count = channels_of(picture) if channels is None else channels
    height, width = sides or (picture.height, picture.width)
    convert = resize_and_crop_16 if depth == 16 or picture.mode == "F" else resize_and_crop
    pixels = convert(picture, count, height, width)
    normalize = Normalization.of(pixels.dtype, *checked_mean_and_std(mean, std, len(pixels)))
    result: Array = normalize(pixels)
    return result


def chosen_depth(depth: Depth | None, size: Any, channels: Any, mean: Any, std: Any) -> Depth:
    """`depth`, checked, or else its default.

    That is "auto", but 8 if the other options are a data set's `preprocessing`, which names no
    depth if it is 8. Such options are recognised by their form: lists for size, mean and std.
    """
    if depth is None:
        is_from_a_dataset = channels is not None and all(type(x) is list for x in (size, mean, std))
        return 8 if is_from_a_dataset else "auto"
    if depth not in (8, 16, "auto"):
        raise DataError(f'depth must be 8, 16 or "auto"; got {depth!r}')
    return depth


def decode(image: Picture, depth: Depth = "auto") -> Image.Image:
    """The picture, turned as its EXIF data says, and of mode F if it keeps more than 8 bits."""
    try:
        return cw.open_image(image, depth=8 if depth == 8 else None)
    except cw.ArgumentError as error:
        raise DataError(str(error)) from error


def channels_of(picture: Image.Image) -> int:
    """1 for a grey picture, and else 3."""
    return 1 if picture.mode in ("L", "F") else 3


def height_and_width(size: Size) -> tuple[int, int]:
    """The `size` option as two checked numbers."""
    sides = cw.arguments.integers(size, "size")
    if len(sides) not in (1, 2) or not all(1 <= side <= _LONGEST_SIDE for side in sides):
        raise DataError(
            f"size must be one side or (height, width), from 1 to {_LONGEST_SIDE}; got {size}"
        )
    return sides[0], sides[-1]


def mode_for(channels: int) -> str:
    """Pillow's mode for this number of channels. It raises if there is none."""
    if cw.arguments.integer(channels, "channels") not in MODES:
        raise DataError(f"pictures have 1, 3 or 4 channels (grey, RGB or RGBA); got {channels}")
    return MODES[channels]


def resized(
    picture: Image.Image,
    height: int,
    width: int,
    region: Region | None = None,
    method: Image.Resampling = Image.Resampling.BICUBIC,
) -> Array:
    """The pixels of a region at that size; by default, of the largest centred one of that shape.

    Pictures and masks both go through this, so they have the same geometry.
    """
    if region is None:
        return np.asarray(ImageOps.fit(picture, (width, height), method))
    return np.asarray(picture.resize((width, height), method, region(*picture.size)))


def resized_mask(mask: Array, height: int, width: int, region: Region | None = None) -> Array:
    """Like `resized`, by nearest neighbour, of an array of integers."""
    picture = Image.fromarray(mask.astype(np.int32, copy=False))
    return resized(picture, height, width, region, Image.Resampling.NEAREST)


def resize_and_crop(
    picture: Image.Image, channels: int, height: int, width: int, region: Region | None = None
) -> Array:
    """A decoded picture as uint8 (C, H, W): resized to cover that size, and cut to its centre.

    With a `region`, that part is resized instead.
    """
    mode = mode_for(channels)
    if picture.mode == "RGBA" and mode != "RGBA":
        # Lay it on white, since the colour under a transparent pixel is arbitrary.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return np.atleast_3d(resized(picture.convert(mode), height, width, region)).transpose(2, 0, 1)


def resize_and_crop_16(
    picture: Image.Image | Array,
    channels: int,
    height: int,
    width: int,
    region: Region | None = None,
) -> Array:
    """Like `resize_and_crop`, as uint16, of a decoded picture or a uint16 (C, H, W) array.

    Pillow has no deep colour, so each channel is resized on its own.
    """
    mode_for(channels)
    if isinstance(picture, np.ndarray):
        bands = picture / np.float32(65535)
    elif picture.mode == "F":
        bands = np.asarray(picture)[None]
    else:
        return resize_and_crop(picture, channels, height, width, region) * np.uint16(65535 // 255)
    if len(bands) == 4 and channels != 4:  # lay it on white
        bands = bands[:3] * bands[3] + (1 - bands[3])
    if len(bands) == 3 and channels == 1:
        bands = np.einsum("c,chw->hw", LUMA, bands)[None]
    result = np.full((channels, height, width), 65535, np.uint16)  # opaque, if it has no alpha
    planes = [resized(Image.fromarray(band), height, width, region) for band in bands]
    result[: max(len(bands), 3)] = np.rint(np.clip(np.array(planes), 0, 1) * 65535)
    return result


def checked_mean_and_std(mean: Any, std: Any, channels: int) -> tuple[list[float], list[float]]:
    """The `mean` and `std` options as lists with one value for each channel."""
    means, deviations = _per_channel(mean, "mean", channels), _per_channel(std, "std", channels)
    if min(deviations) <= 0:
        raise DataError(f"std must be above 0; got {std}")
    if max(means) > 1:
        raise DataError(f"mean is of pixels from 0 to 1; got {mean}; divide it and std by 255")
    return means, deviations


def _per_channel(values: Any, name: str, channels: int) -> list[float]:
    array = np.ravel(values)
    if (
        len(array) not in (1, channels)
        or array.dtype.kind not in "iuf"
        or not all(np.isfinite(array))
    ):
        raise DataError(
            f"{name} must be one finite number, or one for each channel of {channels}; got {values}"
        )
    return [float(value) for value in np.broadcast_to(array, channels)]


@dataclass(frozen=True)
class Normalization:
    """`(pixels / white - mean) / std` in row-major float32, for channels on axis -3."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]

    @classmethod
    def of(cls, dtype: Any, mean: Sequence[float], std: Sequence[float]) -> "Normalization":
        scales, offsets = 1 / (np.iinfo(dtype).max * np.ravel(std)), np.ravel(mean) / np.ravel(std)
        return cls(tuple(scales.tolist()), tuple(offsets.tolist()))

    def __call__(self, pixels: Any) -> Any:
        """Of an array or a tensor."""
        is_array = isinstance(pixels, np.ndarray)
        scales = np.array(self.scales, np.float32).reshape(-1, 1, 1)
        result = np.multiply(pixels, scales, order="C") if is_array else pixels * scales
        result -= np.array(self.offsets, np.float32).reshape(-1, 1, 1)
        return result
