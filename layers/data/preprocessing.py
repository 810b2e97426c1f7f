"""From a picture to a network's input: channels, size and normalisation."""

import os
from collections.abc import Sequence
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

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LONGEST_SIDE = 8192
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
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
    """A picture or its file as float32 (C, H, W), just as a batch with these options holds it.

    The options are those of `load`.
    """
    sides = None if size is None else height_and_width(size)
    depth = chosen_depth(depth, size, channels, mean, std)
    picture = decode(image, depth)
    count = channels_of(picture) if channels is None else channels
    fit = fitted_16 if depth == 16 or picture.mode == "F" else fitted
    pixels = fit(picture, count, *sides or (picture.height, picture.width))
    return normalize(pixels, *normalization(mean, std, len(pixels)))


def chosen_depth(depth: Depth | None, size: Any, channels: Any, mean: Any, std: Any) -> Depth:
    """A data set's `preprocessing`, which is known by its lists, names no depth if that is 8."""
    if depth is None:
        is_recorded = channels is not None and all(type(x) is list for x in (size, mean, std))
        return 8 if is_recorded else "auto"
    if depth not in (8, 16, "auto"):
        raise DataError(f'depth must be 8, 16 or "auto"; got {depth!r}')
    return depth


def decode(image: Picture, depth: Depth = "auto") -> Image.Image:
    """Upright, and of mode F if it keeps more than 8 bits."""
    try:
        return cw.open_image(image, depth=8 if depth == 8 else None)
    except cw.ArgumentError as error:
        raise DataError(str(error)) from error


def channels_of(picture: Image.Image) -> int:
    return 1 if picture.mode in ("L", "F") else 3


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


def fitted_16(picture: Image.Image | Array, channels: int, height: int, width: int) -> Array:
    """Like `fitted`, as uint16, of a decoded picture or a uint16 (C, H, W) array.

    Pillow has no deep colour, so each channel is resized on its own.
    """
    mode_for(channels)
    if isinstance(picture, np.ndarray):
        bands = picture / np.float32(65535)
    elif picture.mode == "F":
        bands = np.asarray(picture)[None]
    else:
        return fitted(picture, channels, height, width) * np.uint16(65535 // 255)
    if len(bands) == 4 != channels:
        bands = bands[:3] * bands[3] + (1 - bands[3])
    if len(bands) == 3 and channels == 1:
        bands = np.einsum("c,chw->hw", _LUMA, bands)[None]
    result = np.full((channels, height, width), 65535, np.uint16)  # opaque, if it has no alpha
    resized = [
        ImageOps.fit(Image.fromarray(band), (width, height), Image.Resampling.BICUBIC)
        for band in bands
    ]
    result[: max(len(bands), 3)] = np.rint(np.clip(np.array(resized), 0, 1) * 65535)
    return result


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
    scales = (1 / (np.iinfo(pixels.dtype).max * deviations)).astype(np.float32)
    result: Array = np.multiply(pixels, scales, order="C")
    result -= (means / deviations).astype(np.float32)
    return result
