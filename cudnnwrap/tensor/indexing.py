"""Turns what stands in square brackets, and `axis` arguments, into plain positions."""

import operator
from typing import Any

import numpy as np

from cudnnwrap.base.arguments import integers
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, BadIndexError
from cudnnwrap.graph.composed.indexing import Key
from cudnnwrap.graph.ops.elementwise import CheckIndices
from cudnnwrap.tensor.impl import TensorImpl


def resolve_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """None means all axes; negative ones count from the end."""
    given = tuple(range(ndim)) if axis is None else integers(axis, "axis")
    if any(not -ndim <= one < ndim for one in given):
        raise BadIndexError(f"axis {axis} is out of range for {ndim} dimensions")
    axes = tuple(one % ndim for one in given)
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"axis {axis} names an axis twice")
    return axes


def resolve_axis(axis: Any, ndim: int) -> int:
    if axis is None or len(axes := resolve_axes(axis, ndim)) != 1:
        raise ArgumentTypeError(f"axis must be one integer; got {axis!r}")
    return axes[0]


def _is_array(item: Any) -> bool:
    return isinstance(item, (TensorImpl, np.ndarray))


def _items(key: Any) -> tuple[list[Any], list[int | None]]:
    """The key's items, with a mask as its positions; and the extent that each mask insists on."""
    items: list[Any] = []
    extents: list[int | None] = []
    for item in key if isinstance(key, tuple) else [key]:
        if isinstance(item, (list, tuple, range)):
            item = np.array(item, None if len(item) else np.int64)
        if _is_array(item) and item.dtype == np.bool_ and item.ndim:
            items += np.nonzero(mask := np.asarray(item))  # a mask's values decide the shape
            extents += mask.shape
        else:
            items.append(item)
            extents.append(None)
    return items, extents


def resolve_key(key: Any, shape: Shape) -> tuple[Key, list[Any]]:
    """What `key` takes, as NumPy reads it, and its integer arrays or tensors."""
    items, insisted = _items(key)
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    missing = len(shape) - sum(item is not None for item in items) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise BadIndexError(f"this index has too many parts for shape {shape}")
    has_arrays = any(map(_is_array, items))
    picking = [
        at for at, x in enumerate(items) if not (x is None or x is ... or isinstance(x, slice))
    ]
    adjacent = not picking or picking[-1] - picking[0] < len(picking)
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1], insisted[at : at + 1] = [slice(None)] * missing, [None] * missing

    ranges: list[range] = []
    result: list[int] = []
    arrays: dict[int, Any] = {}
    for item, wanted in zip(items, insisted):
        if item is None:
            result.append(1)
            continue
        whole = range(shape[len(ranges)])
        if wanted not in (None, len(whole)):
            raise BadIndexError(f"a mask of {wanted} does not fit an axis of {len(whole)}")
        if has_arrays and not isinstance(item, slice):  # an integer then counts as an array
            arrays[len(result)] = item = item if _is_array(item) else np.array(_taken(whole, item))
            if isinstance(item, np.ndarray) and item.dtype.kind in "iu":
                CheckIndices(len(whole), wraps=True).check_on_host(item)
                usual = item.dtype.name in ("uint8", "int32", "int64")
                arrays[len(result)] = item if usual else item.astype(np.int64)
            item = slice(None)
        if isinstance(taken := _taken(whole, item), range):
            result.append(len(taken))
        ranges.append(taken if isinstance(taken, range) else range(taken, taken + 1))
    return Key(tuple(ranges), tuple(result), tuple(arrays), adjacent), list(arrays.values())


def _taken(whole: range, item: Any) -> Any:
    try:
        if isinstance(item, (bool, np.bool_)):  # NumPy would take it as a mask
            raise TypeError
        return whole[item if isinstance(item, slice) else operator.index(item)]
    except IndexError:
        raise BadIndexError(f"index {item} is out of range for an axis of {len(whole)}") from None
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"an index is made of integers, slices, arrays, None and ...; got {item!r:.60}"
        ) from None
