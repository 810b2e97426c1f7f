"""Tensors as pictures, and pictures as tensors."""

import math
import os
from typing import Any

import numpy as np
from PIL import Image

from cudnnwrap.base.arguments import converted, number
from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.images.files import open_image
from cudnnwrap.tensor.functions.creation import tensor
from cudnnwrap.tensor.tensor import Tensor

_NAN_COLOUR = 255, 0, 255, 255
_GRID_GREY = 128
_SIGNED_COLOURS = np.array(
    [(5, 48, 97), (67, 147, 195), (255, 255, 255), (214, 96, 77), (103, 0, 31)]
)
"""From the most negative value, through zero, to the most positive."""


def to_image(values: Any, value_range: tuple[float, float] | None = None) -> Image.Image:
    """One picture of an (H, W), (C, H, W) or (N, C, H, W) tensor.

    A sample of 1, 3 or 4 channels is grey, RGB or RGBA; any other shows its channels side by
    side. A batch or a filter bank becomes a grid. The values are stretched to their own range
    unless `value_range` is given, and NaN is magenta.
    """
    batch, columns = _as_batch(values, "to_image"), None
    if batch.shape[1] not in (1, 3, 4):
        columns = batch.shape[1] if len(batch) > 1 else None
        batch = batch.reshape(-1, 1, *batch.shape[2:])
    if value_range is None:
        finite = batch[np.isfinite(batch)]
        spread = finite.size and finite.min() < finite.max()
        low, high = (finite.min(), finite.max()) if spread else (0, 1)
    else:
        low, high = (number(end, "each end of value_range") for end in value_range)
        if not -math.inf < low < high < math.inf:
            raise ArgumentError(f"value_range must be finite, from low to high; got {value_range}")
    levels = np.clip(batch, low, high)
    levels *= 0.5  # so that nothing overflows
    levels -= low / 2
    levels /= high / 2 - low / 2
    levels *= 255
    levels[gaps := np.isnan(levels)] = 0
    tiles = np.rint(levels, out=levels).astype(np.uint8).transpose(0, 2, 3, 1)
    if (missing := gaps.any(axis=1)).any():
        tiles = tiles.repeat(3, axis=-1) if tiles.shape[-1] == 1 else tiles
        tiles[missing] = _NAN_COLOUR[: tiles.shape[-1]]
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    pixels = tiles[0] if len(tiles) == 1 else _grid(tiles, columns)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def to_images(values: Any) -> list[list[Image.Image]]:
    """For each sample, a false-colour picture of each channel.

    All share one scale: blue is negative, white is zero, red is positive, and NaN is magenta.
    """
    batch = _as_batch(values, "to_images")
    largest = np.abs(batch[np.isfinite(batch)]).max(initial=0) or 1
    stops, levels = np.linspace(-127, 127, len(_SIGNED_COLOURS)), np.arange(-127, 128)
    palette = np.stack([np.interp(levels, stops, channel) for channel in _SIGNED_COLOURS.T], axis=1)
    palette = np.vstack([np.rint(palette), _NAN_COLOUR[:3]]).astype(np.uint8)
    entries = np.rint(np.clip(batch / largest, -1, 1) * 127) + 127
    pictures = np.nan_to_num(entries, nan=255).astype(np.uint8)
    return [[Image.fromarray(palette.take(one, axis=0)) for one in sample] for sample in pictures]


def from_image(image: Image.Image | str | os.PathLike[str]) -> Tensor:
    """A picture, or the one in a file, as float32 (C, H, W) from 0 to 1, the right way up.

    C is 1 for grey, 3 for colour, and 4 where there is transparency.
    """
    picture = open_image(image)
    pixels = np.stack([np.asarray(band) for band in picture.split()])
    white = 1 if picture.mode == "F" else 255
    return tensor(np.divide(pixels, white, dtype=np.float32))


def _as_batch(values: Any, call: str) -> Array:
    array = converted(values, DataType.FLOAT64)
    if array.ndim not in (2, 3, 4) or not array.size:
        raise ShapeError(f"{call} takes shape (H, W), (C, H, W) or (N, C, H, W); got {array.shape}")
    return array.reshape((1,) * (4 - array.ndim) + array.shape)


def _grid(tiles: Array, columns: int) -> Array:
    """(N, H, W, C) tiles in rows, one pixel apart."""
    count, height, width, channels = tiles.shape
    rows = -(-count // columns)
    cells = np.full((rows * columns, height + 1, width + 1, channels), _GRID_GREY, np.uint8)
    cells[:count, :-1, :-1] = tiles
    by_row = cells.reshape(rows, columns, *cells.shape[1:]).swapaxes(1, 2)
    return by_row.reshape(rows * (height + 1), columns * (width + 1), channels)[:-1, :-1]
