"""Small folders of IDX files."""

import struct

import numpy as np


def encode(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_folder(folder, count=60, size=8):
    """Three classes, each with one bright row."""
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for split in ("train", "t10k"):
        labels = (np.arange(count) % 3).astype(np.uint8)
        images = rng.integers(0, 100, (count, size, size), np.uint8)
        images[range(count), 2 * labels] = 255
        (folder / f"{split}-images-idx3-ubyte").write_bytes(encode(images))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(encode(labels))
    return folder
