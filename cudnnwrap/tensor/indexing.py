"""Turns what stands in square brackets, and `axis` arguments, into plain positions."""

from typing import Any

from cudnnwrap.core.arguments import integers
from cudnnwrap.core.descriptors import Shape
from cudnnwrap.core.errors import ArgumentError, ArgumentTypeError, BadIndexError
from cudnnwrap.graph.ops.slicing import Ranges


def resolve_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """None means all axes; negative ones count from the end."""
    given = tuple(range(ndim)) if axis is None else integers(axis, "axis")
    if any(not -ndim <= one < ndim for one in given):
        raise BadIndexError(f"axis {axis} is out of range for {ndim} dimensions")
    axes = tuple(one % ndim for one in given)
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"axis {axis} names an axis twice")
    return axes


def resolve_key(key: Any, shape: Shape) -> tuple[Ranges, Shape]:
    """The positions that `key` takes along each axis, and the shape that NumPy gives them."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    missing = len(shape) - sum(item is not None for item in items) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise BadIndexError(f"the index {key!r} does not fit shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * missing
    ranges: list[range] = []
    result = []
    for item in items:
        if item is None:
            result.append(1)
            continue
        extent = shape[len(ranges)]
        try:
            if isinstance(item, bool):  # NumPy would take it as a mask
                raise TypeError
            taken = range(extent)[item]
        except IndexError:
            raise BadIndexError(f"index {item} is out of range for an axis of {extent}") from None
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"an index is made of integers, slices, None and ...; got {item!r:.60}"
            ) from None
        if isinstance(taken, range):
            result.append(len(taken))
        ranges.append(taken if isinstance(taken, range) else range(taken, taken + 1))
    return tuple(ranges), tuple(result)
