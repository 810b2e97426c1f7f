"""Random flips and crops of training pictures."""

from collections.abc import Collection

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from layers.data.errors import DataError
from layers.state import Array

Augment = bool | str | Collection[str]
_KINDS = "flip", "crop"
_SIDE_OVER_SHIFT = 8
"""A crop shifts a picture by up to an eighth of its side: 4 pixels of 32, as usual for CIFAR."""


def augmentation_kinds(augment: Augment) -> tuple[str, ...]:
    """Which of "flip" and "crop" the `augment` option asks for."""
    if isinstance(augment, bool):
        return _KINDS if augment else ()
    names = [augment] if isinstance(augment, str) else augment
    if not isinstance(names, Collection) or any(name not in _KINDS for name in names):
        raise DataError(f"augment must be True, False or some of {_KINDS}; got {augment!r}")
    return tuple(kind for kind in _KINDS if kind in names)


class Augmentation:
    """One epoch's flips and crops. All are drawn at once, so that batches can be skipped."""

    def __init__(
        self, kinds: Collection[str], shape: tuple[int, ...], generator: np.random.Generator
    ) -> None:
        count, self._margins = shape[0], np.array(shape[2:]) // _SIDE_OVER_SHIFT
        self._flipped = generator.random(count) < 0.5 if "flip" in kinds else None
        self._corners = (
            generator.integers(0, 2 * self._margins + 1, (count, 2)) if "crop" in kinds else None
        )

    def __call__(self, images: Array, samples: Array) -> Array:
        """Augment `images`, possibly in place. `samples` has their indices in the data set."""
        if self._corners is not None:
            padded = np.pad(images, [(0, 0), (0, 0), *zip(self._margins, self._margins)])
            windows = sliding_window_view(padded, images.shape[1:], axis=(1, 2, 3))
            tops, lefts = self._corners[samples].T
            images = windows[np.arange(len(images)), 0, tops, lefts]
        if self._flipped is not None:
            flipped = self._flipped[samples]
            images[flipped] = images[flipped, :, :, ::-1]
        return images
