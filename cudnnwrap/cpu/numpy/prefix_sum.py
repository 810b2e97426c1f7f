"""Running sums along the middle one of three axes."""

import numpy as np

from cudnnwrap.base.descriptors import Array


def cumsum(x: Array, y: Array) -> None:
    np.cumsum(x, axis=1, dtype=y.dtype, out=y)
