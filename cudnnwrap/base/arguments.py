"""Checks of plain arguments, which name the argument when they fail."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError

Ints = int | Sequence[int]


def integer(value: Any, name: str, least: int | None = None, below: int | None = None) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer; got {value!r}") from None
    if least is not None and result < least:
        raise ArgumentError(f"{name} must be at least {least}; got {result}")
    if below is not None and result >= below:
        raise ArgumentError(f"{name} must be below {below}; got {result}")
    return result


def integers(values: Any, name: str, least: int | None = None) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    items = values if isinstance(values, (tuple, list, range)) else (values,)
    return tuple(integer(item, f"each of {name} {values!r}", least) for item in items)


def number(
    value: Any, name: str, least: float = -float("inf"), most: float = float("inf")
) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number; got {value!r}")
    if not least <= float(value) <= most:
        raise ArgumentError(f"{name} must be from {least} to {most}; got {value}")
    return float(value)


def per_axis(values: tuple[Any, ...], count: int, name: str) -> tuple[Any, ...]:
    """One value for all spatial axes, or one for each."""
    if len(values) not in (1, count):
        raise ArgumentError(f"{name} {values} does not fit {count} spatial dimensions")
    return values * count if len(values) == 1 else values


def converted(array: Any, dtype: DataType) -> np.ndarray[Any, np.dtype[Any]]:
    """An array in `dtype`. Floating-point values may round; any others must stay exact."""
    # The caller asks for a copy of the values, so a tensor's history does not matter.
    values = np.asarray(array.detach() if hasattr(array, "detach") else array)
    if values.dtype == dtype.dtype:
        return values
    if values.dtype.kind not in "biuf" + "c" * dtype.is_complex and values.dtype.name != "bfloat16":
        raise ArgumentTypeError(f"expected real numbers; got an array of {values.dtype}")
    with np.errstate(all="ignore"):
        result = values.astype(dtype.dtype)
    if not dtype.is_inexact and not np.array_equal(result, values):
        raise ArgumentTypeError(f"{dtype} cannot hold the values of this {values.dtype} array")
    return result
