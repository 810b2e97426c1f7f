"""Checks of `axis` and `dim` arguments."""

from typing import Any

from cudnnwrap.base.arguments import integers
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, BadIndexError

Axes = tuple[int, ...]


def resolve_axes(axis: Any, ndim: int) -> Axes:
    """The axes as numbers from 0. None means all, and negative ones count from the end."""
    given = tuple(range(ndim)) if axis is None else integers(axis, "axis")
    if any(not -ndim <= one < ndim for one in given):
        raise BadIndexError(f"axis {axis} is out of range for {ndim} dimensions")
    axes = tuple(one % ndim for one in given)
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"axis {axis} names an axis twice")
    return axes


def resolve_axis(axis: Any, ndim: int) -> int:
    """Like `resolve_axes`, for exactly one axis."""
    if axis is None or len(axes := resolve_axes(axis, ndim)) != 1:
        raise ArgumentTypeError(f"axis must be one integer; got {axis!r}")
    return axes[0]
