"""The pictures that a training run leaves."""

import numpy as np
from PIL import Image, ImageDraw

import cudnnwrap as cw
from layers.data import Dataset
from layers.evaluation import predict
from layers.layer import Layer

_COLUMNS, _ROWS, _TILE, _MARGIN, _CAPTION = 8, 4, 84, 6, 28
_RIGHT, _WRONG = (0, 110, 50), (200, 0, 0)


def filters(weight: cw.Tensor) -> Image.Image:
    """Each weight is a square, and each filter has a white frame."""
    squares = weight.numpy().repeat(18, axis=2).repeat(18, axis=3)
    frame = [(0, 0), (0, 0), (_MARGIN, _MARGIN), (_MARGIN, _MARGIN)]
    return cw.to_image(np.pad(squares, frame, constant_values=squares.max()))


def predictions(net: Layer, data: Dataset) -> Image.Image:
    """The first pictures with the network's answers; a wrong one is red, above the right one."""
    count = _COLUMNS * _ROWS
    shown = Dataset(data.images[:count], data.labels[:count], data.classes, data.mean, data.std)
    width, height = _TILE + _MARGIN, _TILE + _CAPTION + _MARGIN
    sheet = Image.new("RGB", (_COLUMNS * width + _MARGIN, _ROWS * height + _MARGIN), "white")
    answers = predict(net, shown).argmax(axis=1)
    for number, (image, label, answer) in enumerate(zip(shown.images, shown.labels, answers)):
        row, column = divmod(number, _COLUMNS)
        x, y = _MARGIN + column * width, _MARGIN + row * height
        tile = cw.to_image(image, value_range=(0, 255))
        sheet.paste(tile.resize((_TILE, _TILE), Image.Resampling.NEAREST), (x, y))
        caption = data.classes[answer] + ("" if answer == label else f"\nis {data.classes[label]}")
        colour = _RIGHT if answer == label else _WRONG
        ImageDraw.Draw(sheet).text((x, y + _TILE + 2), caption, colour, spacing=1)
    return sheet
