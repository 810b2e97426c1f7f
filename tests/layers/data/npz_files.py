"""Small .npz archives."""

import numpy as np

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 8, 8), np.uint8)


LABELS = np.arange(10) % 2


def archive(folder, names="", **arrays):
    """Write set.npz with `arrays`, and for each of `names` PIXELS if it has an x, else LABELS."""
    named = {name: PIXELS if "x" in name.lower() else LABELS for name in names.split()}
    np.savez(folder / "set.npz", **named | arrays)
    return folder / "set.npz"
