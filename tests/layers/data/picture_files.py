"""Small folders of pictures."""

import numpy as np
from PIL import Image


def write(root, *folders, count=5, size=(8, 8), mode="RGB"):
    """Fill each of the folders with `count` random PNG files. Returns `root`."""
    rng = np.random.default_rng(0)
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = rng.integers(0, 256, (*size, 3), np.uint8)
            Image.fromarray(pixels).convert(mode).save(root / folder / f"{number}.png")
    return root


def everything(data):
    """All images of a data set, as one normalised batch."""
    return next(data.batches(len(data)))[0]
