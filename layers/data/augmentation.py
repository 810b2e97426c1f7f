"""Random flips and crops of training pictures."""

from collections.abc import Collection

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from layers.data.errors import DataError
from layers.state import Array

Augment = bool | str | Collection[str]
_KINDS = "flip", "crop"


def kinds_in(augment: Augment) -> tuple[str, ...]:
    if isinstance(augment, bool):
        return _KINDS if augment else ()
    names = [augment] if isinstance(augment, str) else augment
    if not isinstance(names, Collection) or any(name not in _KINDS for name in names):
        raise DataError(f"augment must be True, False or some of {_KINDS}; got {augment!r}")
    return tuple(kind for kind in _KINDS if kind in names)


class Augmentation:
    """One epoch's choices. All are drawn at once, so a batch depends on no batch before it."""

    def __init__(
        self, kinds: Collection[str], shape: tuple[int, ...], generator: np.random.Generator
    ) -> None:
        count, self._margins = shape[0], np.array(shape[2:]) // 8
        self._flipped = generator.random(count) < 0.5 if "flip" in kinds else None
        self._corners = (
            generator.integers(0, 2 * self._margins + 1, (count, 2)) if "crop" in kinds else None
        )

    def __call__(self, images: Array, samples: Array) -> Array:
        """`images`, which this may overwrite, are those of the numbers in `samples`."""
        if self._corners is not None:
            padded = np.pad(images, [(0, 0), (0, 0), *zip(self._margins, self._margins)])
            windows = sliding_window_view(padded, images.shape[1:], axis=(1, 2, 3))
            tops, lefts = self._corners[samples].T
            images = windows[np.arange(len(images)), 0, tops, lefts]
        if self._flipped is not None:
            flipped = self._flipped[samples]
            images[flipped] = images[flipped, :, :, ::-1]
        return images
