"""Tensors as pictures, and pictures as tensors."""

import math
import os
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from cudnnwrap.base.arguments import converted, number
from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.images.files import open_image
from cudnnwrap.tensor.functions.creation import tensor
from cudnnwrap.tensor.tensor import Tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_NAN_COLOUR = 255, 0, 255, 255  # opaque magenta
_GRID_GREY = 128
_LEVELS_PER_SIGN = 127
_NAN_INDEX = 255
"""In the palette of `to_images`, after the negative levels, zero and the positive levels."""
_SIGNED_COLOURS = np.array(
    [(5, 48, 97), (67, 147, 195), (255, 255, 255), (214, 96, 77), (103, 0, 31)]
)
"""From the most negative value, through zero, to the most positive."""


def to_image(values: "ArrayLike", value_range: tuple[float, float] | None = None) -> Image.Image:
    """Return one PIL image of a tensor. NaN is magenta.

    A sample of 1, 3 or 4 channels is grey, RGB or RGBA; any other shows its channels side by side.
    A batch or a filter bank becomes a grid, with one pixel between its tiles.

    Args:
        values: a tensor or an array of shape (H, W), (C, H, W) or (N, C, H, W).
        value_range: the values `(low, high)` that become 0 and 255, beyond which others are
            clipped. By default, the smallest and the largest finite value.

    Example:
        >>> np.asarray(cw.to_image([[0.0, 0.2, 1.0]])).tolist()
        [[0, 51, 255]]
        >>> cw.to_image(cw.zeros((4, 3, 8, 8))).size
        (17, 17)
    """
    batch, columns = _as_batch(values, "to_image"), None
    if batch.shape[1] not in (1, 3, 4):
        columns = batch.shape[1] if len(batch) > 1 else None
        batch = batch.reshape(-1, 1, *batch.shape[2:])
    if value_range is None:
        finite = batch[np.isfinite(batch)]
        varies = finite.size and finite.min() < finite.max()
        low, high = (finite.min(), finite.max()) if varies else (0, 1)
    else:
        low, high = (number(end, "each end of value_range") for end in value_range)
        if not -math.inf < low < high < math.inf:
            raise ArgumentError(f"value_range must be finite, from low to high; got {value_range}")
    levels = np.clip(batch, low, high)
    levels *= 0.5  # all values are halved, since `high - low` could overflow
    levels -= low / 2
    levels /= high / 2 - low / 2
    levels *= 255
    is_nan = np.isnan(levels)
    levels[is_nan] = 0
    tiles = np.rint(levels, out=levels).astype(np.uint8).transpose(0, 2, 3, 1)
    nan_pixels = is_nan.any(axis=1)
    if nan_pixels.any():
        tiles = tiles.repeat(3, axis=-1) if tiles.shape[-1] == 1 else tiles
        tiles[nan_pixels] = _NAN_COLOUR[: tiles.shape[-1]]
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    pixels = tiles[0] if len(tiles) == 1 else _grid(tiles, columns)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def to_images(values: "ArrayLike") -> list[list[Image.Image]]:
    """Return a false-colour RGB image of each channel, as `images[sample][channel]`.

    All share one scale: blue is negative, white is zero, red is positive, and NaN is magenta.

    Args:
        values: a tensor or an array of shape (H, W), (C, H, W) or (N, C, H, W).

    Example:
        >>> images = cw.to_images(cw.zeros((2, 5, 3, 4)))
        >>> len(images), len(images[0]), images[0][0].size
        (2, 5, (4, 3))
    """
    batch = _as_batch(values, "to_images")
    largest = np.abs(batch[np.isfinite(batch)]).max(initial=0) or 1
    stops = np.linspace(-_LEVELS_PER_SIGN, _LEVELS_PER_SIGN, len(_SIGNED_COLOURS))
    levels = np.arange(-_LEVELS_PER_SIGN, _LEVELS_PER_SIGN + 1)
    palette = np.stack([np.interp(levels, stops, channel) for channel in _SIGNED_COLOURS.T], axis=1)
    palette = np.vstack([np.rint(palette), _NAN_COLOUR[:3]]).astype(np.uint8)
    entries = np.rint(np.clip(batch / largest, -1, 1) * _LEVELS_PER_SIGN) + _LEVELS_PER_SIGN
    pictures = np.nan_to_num(entries, nan=_NAN_INDEX).astype(np.uint8)
    return [[Image.fromarray(palette.take(one, axis=0)) for one in sample] for sample in pictures]


def from_image(image: Image.Image | str | os.PathLike[str]) -> Tensor:
    """Return a picture as a float32 tensor of shape (C, H, W), with values from 0 to 1.

    C is 1 for grey, 3 for colour, and 4 where there is transparency. The picture is decoded and
    turned upright by `open_image`.

    Args:
        image: a PIL image or a path.

    Example:
        >>> cw.from_image(cw.to_image([[0.0, 1.0]])).numpy().tolist()
        [[[0.0, 1.0]]]
    """
    picture = open_image(image)
    pixels = np.stack([np.asarray(band) for band in picture.split()])
    white = 1 if picture.mode == "F" else 255
    return tensor(np.divide(pixels, white, dtype=np.float32))


def _as_batch(values: "ArrayLike", call: str) -> Array:
    """Return the values as a float64 array of shape (N, C, H, W)."""
    array = converted(values, DataType.FLOAT64)
    if array.ndim not in (2, 3, 4) or not array.size:
        raise ShapeError(f"{call} takes shape (H, W), (C, H, W) or (N, C, H, W); got {array.shape}")
    return array.reshape((1,) * (4 - array.ndim) + array.shape)


def _grid(tiles: Array, columns: int) -> Array:
    """Arrange (N, H, W, C) tiles in rows of `columns`, one pixel apart."""
    count, height, width, channels = tiles.shape
    rows = -(-count // columns)
    framed = np.full((rows * columns, height + 1, width + 1, channels), _GRID_GREY, np.uint8)
    framed[:count, :-1, :-1] = tiles
    by_row = framed.reshape(rows, columns, *framed.shape[1:]).swapaxes(1, 2)
    return by_row.reshape(rows * (height + 1), columns * (width + 1), channels)[:-1, :-1]
