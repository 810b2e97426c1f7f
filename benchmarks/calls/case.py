"""A call that is timed, and the sizes at which it is."""

from collections.abc import Callable
from typing import Any

import numpy as np

Job = Callable[[], object]
Shape = tuple[int, ...]
Case = Callable[[Shape], tuple[Job, Job]]
"""From the shape of a batch of images to our call and the peer's, on the current handler."""

SMALL, LARGE = (2, 6, 7, 5), (24, 48, 45, 37)
TENFOLD = (10 * LARGE[0], *LARGE[1:])


def random(*shape: int) -> Any:
    return np.random.default_rng(0).random(shape, np.float32) + np.float32(0.5)
