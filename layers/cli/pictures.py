"""The pictures that the command writes."""

import math

import numpy as np
from PIL import Image, ImageDraw

import cudnnwrap as cw
from layers.data import Dataset
from layers.nn.layer import Layer
from layers.training.evaluation import predict

_COLUMNS, _ROWS, _TILE, _MARGIN, _CAPTION = 8, 4, 84, 6, 28
_RIGHT, _WRONG = (0, 110, 50), (200, 0, 0)


def filters(weight: cw.Tensor) -> Image.Image:
    """Each weight is a square, and each filter has its own scale and a white frame."""
    zoom, values = max(54 // weight.shape[2], 1), weight.numpy()
    values /= np.abs(values).max(axis=(1, 2, 3), keepdims=True).clip(1e-3)
    squares = values.repeat(zoom, axis=2).repeat(zoom, axis=3)
    frame = [(0, 0), (0, 0), (_MARGIN, _MARGIN), (_MARGIN, _MARGIN)]
    return cw.to_image(np.pad(squares, frame, constant_values=squares.max()))


def predictions(net: Layer, data: Dataset) -> Image.Image:
    """Some pictures with the network's answers; a wrong one is red, above the right one."""
    some = np.linspace(0, len(data) - 1, min(_COLUMNS * _ROWS, len(data))).astype(int)
    shown = Dataset(data.images[some], data.labels[some], data.classes, data.mean, data.std)
    width, height = _TILE + _MARGIN, _TILE + _CAPTION + _MARGIN
    rows = math.ceil(len(some) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * width + _MARGIN, rows * height + _MARGIN), "white")
    answers = predict(net, shown).argmax(axis=1)
    # Pillow's own font has few letters beyond ASCII.
    names = [name if name.isascii() else f"class {n}" for n, name in enumerate(data.classes)]
    for number, (image, label, answer) in enumerate(zip(shown.images, shown.labels, answers)):
        row, column = divmod(number, _COLUMNS)
        x, y = _MARGIN + column * width, _MARGIN + row * height
        tile = cw.to_image(image, value_range=(0, np.iinfo(image.dtype).max))
        sheet.paste(_fitted(tile, _TILE), (x, y))
        caption = names[answer] + ("" if answer == label else f"\nis {names[label]}")
        colour = _RIGHT if answer == label else _WRONG
        ImageDraw.Draw(sheet).text((x, y + _TILE + 2), caption, colour, spacing=1)
    return sheet


def feature_maps(output: cw.Tensor) -> Image.Image:
    """One sample's channels in a grid, on one scale: blue is negative, and red positive."""
    maps, side = cw.to_images(output)[0], max(*output.shape[2:], 28)
    columns, pitch = math.ceil(math.sqrt(len(maps))), side + 2
    sheet = Image.new("RGB", (columns * pitch, math.ceil(len(maps) / columns) * pitch), "grey")
    for number, picture in enumerate(maps):
        row, column = divmod(number, columns)
        sheet.paste(_fitted(picture, side), (column * pitch + 1, row * pitch + 1))
    return sheet


def _fitted(picture: Image.Image, side: int) -> Image.Image:
    grows = max(picture.size) <= side
    method = Image.Resampling.NEAREST if grows else Image.Resampling.LANCZOS
    width, height = (max(round(n * side / max(picture.size)), 1) for n in picture.size)
    return picture.resize((width, height), method)
