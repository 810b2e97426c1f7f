"""The three convolutions in plain float64, one filter tap at a time.

x is (N, C, *spatial), w is (K, C / groups, *taps) and y is (N, K, *spatial).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Convolution:
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    flipped: bool
    """A true convolution, as opposed to a cross-correlation."""

    def forward(self, x: np.ndarray, w: np.ndarray, y_shape: Sequence[int]) -> np.ndarray:
        groups, padded = x.shape[1] // w.shape[1], self._pad(x)
        y = sum(
            _filters(w[tap], groups) @ _images(padded[window], groups)
            for tap, window in self._taps(w.shape, y_shape)
        )
        return y.reshape(y_shape)

    def backward_data(self, dy: np.ndarray, w: np.ndarray, x_shape: Sequence[int]) -> np.ndarray:
        groups, padded = x_shape[1] // w.shape[1], self._pad(np.zeros(x_shape))
        for tap, window in self._taps(w.shape, dy.shape):
            share = _filters(w[tap], groups).mT @ _images(dy, groups)
            padded[window] += share.reshape(padded[window].shape)
        return padded[..., *(slice(at, at + size) for at, size in zip(self.before, x_shape[2:]))]

    def backward_filter(self, x: np.ndarray, dy: np.ndarray, w_shape: Sequence[int]) -> np.ndarray:
        groups, padded, dw = x.shape[1] // w_shape[1], self._pad(x), np.empty(w_shape)
        for tap, window in self._taps(w_shape, dy.shape):
            per_image = _images(dy, groups) @ _images(padded[window], groups).mT
            dw[tap] = per_image.sum(axis=0).reshape(w_shape[:2])
        return dw

    def _pad(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(0, 0), (0, 0), *zip(self.before, self.after)])

    def _taps(self, w_shape: Sequence[int], y_shape: Sequence[int]) -> Iterator[tuple]:
        """The index of each tap in w, and of the padded inputs that it meets."""
        for position in np.ndindex(*w_shape[2:]):
            window = (
                slice(at * dilation, at * dilation + (size - 1) * stride + 1, stride)
                for at, dilation, stride, size in zip(
                    position, self.dilations, self.strides, y_shape[2:]
                )
            )
            tap = [-1 - at for at in position] if self.flipped else position
            yield (..., *tap), (..., *window)


def _images(values: np.ndarray, groups: int) -> np.ndarray:
    """As (image, group, channel, pixel)."""
    return values.reshape(len(values), groups, values.shape[1] // groups, -1)


def _filters(tap: np.ndarray, groups: int) -> np.ndarray:
    """As (group, output channel, input channel)."""
    return np.ascontiguousarray(tap).reshape(groups, -1, tap.shape[1])
