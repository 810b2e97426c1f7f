"""Checks of `axis` and `dim` arguments."""

from typing import Any

from cudnnwrap.base.arguments import integers
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, BadIndexError

Axes = tuple[int, ...]


def resolve_axes(axis: Any, ndim: int, name: str = "axis") -> Axes:
    """The axes as numbers from 0. None means all, and negative ones count from the end.

    `name` is what an error calls the argument, such as "moveaxis: source".
    """
    if type(axis) is bool:  # as in PyTorch's `x.var(False)`
        raise ArgumentTypeError(f"{name} must be an integer; got {axis}")
    given = tuple(range(ndim)) if axis is None else integers(axis, name)
    if any(not -ndim <= one < ndim for one in given):
        raise BadIndexError(f"{name} {axis} is out of range for {ndim} dimensions")
    axes = tuple(one % ndim for one in given)
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{name} {axis} names an axis twice")
    return axes


def resolve_axis(axis: Any, ndim: int, name: str = "axis") -> int:
    """Like `resolve_axes`, for exactly one axis."""
    if axis is None or len(axes := resolve_axes(axis, ndim, name)) != 1:
        raise ArgumentTypeError(f"{name} must be one integer; got {axis!r}")
    return axes[0]


def with_extent(shape: tuple[int, ...], axis: int, extent: int) -> tuple[int, ...]:
    """`shape`, with another length for one axis."""
    return (*shape[:axis], extent, *shape[axis + 1 :])
