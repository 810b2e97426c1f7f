"""From a picture to a network's input: channels, size and normalisation."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import cudnnwrap as cw
from layers.data.errors import DataError
from layers.state import Array

Picture = Image.Image | str | os.PathLike[str]
PerChannel = float | Sequence[float]
Size = int | Sequence[int]

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LONGEST_SIDE = 8192


def preprocess(
    image: Picture,
    *,
    size: Size | None = None,
    channels: int | None = None,
    mean: PerChannel = 0,
    std: PerChannel = 1,
) -> Array:
    """A picture or its file as float32 (C, H, W), just as a batch with these options holds it."""
    sides, picture = None if size is None else height_and_width(size), decode(image)
    count = channels_of(picture) if channels is None else channels
    pixels = fitted(picture, count, *sides or (picture.height, picture.width))
    return normalize(pixels, *normalization(mean, std, len(pixels)))


def decode(image: Picture) -> Image.Image:
    """Upright, with 8 bits a channel."""
    try:
        picture = cw.open_image(image)
    except cw.ArgumentError as error:
        raise DataError(str(error)) from error
    if picture.mode == "F":
        return Image.fromarray(np.rint(np.asarray(picture) * 255).astype(np.uint8))
    return picture


def channels_of(picture: Image.Image) -> int:
    return 1 if picture.mode == "L" else 3


def height_and_width(size: Size) -> tuple[int, int]:
    sides = cw.arguments.integers(size, "size")
    if len(sides) not in (1, 2) or not all(1 <= side <= _LONGEST_SIDE for side in sides):
        raise DataError(
            f"size must be one side or (height, width), from 1 to {_LONGEST_SIDE}; got {size}"
        )
    return sides[0], sides[-1]


def mode_for(channels: int) -> str:
    if cw.arguments.integer(channels, "channels") not in MODES:
        raise DataError(f"pictures have 1, 3 or 4 channels (grey, RGB or RGBA); got {channels}")
    return MODES[channels]


def fitted(picture: Image.Image, channels: int, height: int, width: int) -> Array:
    """A decoded picture as uint8 (C, H, W): resized to cover that size, and cut to its centre."""
    mode = mode_for(channels)
    if picture.mode == "RGBA" != mode:  # the colour under a transparent pixel is arbitrary
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    picture = ImageOps.fit(picture.convert(mode), (width, height), Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def normalization(mean: Any, std: Any, channels: int) -> tuple[list[float], list[float]]:
    """Checked, with one value for each channel."""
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


def normalize(pixels: Array, mean: Sequence[float], std: Sequence[float]) -> Array:
    means, deviations = (np.reshape(values, (-1, 1, 1)) for values in (mean, std))
    result: Array = np.multiply(pixels, (1 / (255 * deviations)).astype(np.float32), order="C")
    result -= (means / deviations).astype(np.float32)
    return result
