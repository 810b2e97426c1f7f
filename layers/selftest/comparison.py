"""How far a result is from the expected one, and how far it may be."""

import math
from dataclasses import dataclass

import numpy as np

import cudnnwrap as cw
from layers.state import Array

_TOLERANCES = {
    cw.DataType.FLOAT16: 4e-3,
    cw.DataType.BFLOAT16: 2e-2,
    cw.DataType.FLOAT32: 2e-5,
    cw.DataType.FLOAT64: 1e-10,
}
"""A half type may round a few times. The others may add up in any order, but not in less
precision: TF32 is off by about 3e-4, and float32 by 1e-7."""
_TF32_TOLERANCE = 4e-3
_FULL_PRECISION_FACTORS = {cw.NumericalNote.WINOGRAD: 25, cw.NumericalNote.FFT: 5}
"""By how much algorithms with these transforms may magnify rounding errors."""
_LOW_PRECISION_FACTORS = {cw.NumericalNote.WINOGRAD: 5, cw.NumericalNote.FFT: 2}
"""The same with 16 bits or TF32, whose tolerances are wide already."""


def tolerance_of(
    dtype: cw.DataType, tf32: bool = False, notes: frozenset[cw.NumericalNote] = frozenset()
) -> float:
    """The allowed error, relative to the largest expected value. Integers must be equal."""
    tolerance = _TF32_TOLERANCE if tf32 else _TOLERANCES.get(dtype.real, 0)
    factors = _LOW_PRECISION_FACTORS if tf32 or dtype.is_half else _FULL_PRECISION_FACTORS
    return tolerance * max((factors.get(note, 1) for note in notes), default=1)


@dataclass(frozen=True)
class Difference:
    """How far one result is off. `where` says which values are wrong, if any is."""

    label: str
    error: float
    tolerance: float
    where: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> float:
        """The error as a fraction of the tolerance."""
        if self.tolerance:
            return self.error / self.tolerance
        return math.inf if self.error else 0.0

    def __str__(self) -> str:
        return f"{self.label}: error {self.error:.1e}, tolerance {self.tolerance:.1e}; {self.where}"


@np.errstate(all="ignore")
def compare(
    label: str, actual: Array, expected: Array, tolerance: float, by_norm: bool = False
) -> Difference:
    """The largest error over the largest expected value or, `by_norm`, the ratio of their norms.

    NaN, infinity and integers must be equal. With a tolerance of 0, the error counts the unequal.
    """
    if actual.shape != expected.shape:
        return Difference(label, math.inf, tolerance, f"shape {actual.shape}, not {expected.shape}")
    actual, expected = _widened(actual), _widened(expected)
    if actual.dtype == expected.dtype == np.int64:
        tolerance = 0
    unequal = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    if not unequal.any():
        return Difference(label, 0.0, tolerance)
    if tolerance:
        gaps = np.where(unequal, np.abs(actual - expected), 0)
        gaps = np.where(np.isnan(gaps), np.inf, gaps)
        sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
        measure = np.linalg.norm if by_norm else np.max
        error = float(measure(gaps) / measure(sizes))
        wrong = gaps > tolerance * (sizes if by_norm else sizes.max())
    else:
        gaps = wrong = unequal
        error = float(unequal.sum())
    worst = tuple(map(int, np.unravel_index(np.argmax(gaps), gaps.shape)))
    where = (
        f"{wrong.sum()} of {wrong.size} values are off; "
        f"at {list(worst)} it is {actual[worst]}, not {expected[worst]}"
    )
    return Difference(label, error, tolerance, where)


def _widened(array: Array) -> Array:
    """The array in 64 bits. Integers stay integers, since float64 would round large ones."""
    if array.dtype.kind in "biu":
        return array.astype(np.int64)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
