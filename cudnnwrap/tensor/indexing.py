"""Turns what stands in square brackets into a `Key`, by NumPy's rules."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.errors import ArgumentTypeError, BadIndexError, StateError
from cudnnwrap.graph.composed.indexing import Key
from cudnnwrap.graph.ops.bounds_check import CheckIndices
from cudnnwrap.graph.ops.slicing import AxisSlice
from cudnnwrap.tensor.impl import TensorImpl
from cudnnwrap.tensor.modes import modes


def resolve_key(key: Any, shape: Shape) -> tuple[Key, list[Any]]:
    """The normal form of `key` for a tensor of `shape`, and its integer arrays or tensors."""
    items, mask_extents = _items(key)
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    unindexed = len(shape) - sum(item is not None for item in items) + len(ellipses)
    if unindexed < 0 or len(ellipses) > 1:
        raise BadIndexError(f"this index has too many parts for shape {shape}")
    has_arrays = any(map(_is_array, items))
    # What NumPy calls advanced indices: the arrays, and beside an array the integers too.
    advanced = [
        at for at, x in enumerate(items) if not (x is None or x is ... or isinstance(x, slice))
    ]
    adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)
    # Whole slices replace the ellipsis, or come last if there is none.
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * unindexed
    mask_extents[at : at + 1] = [None] * unindexed

    slices: list[AxisSlice] = []
    sliced_shape: list[int] = []
    arrays: dict[int, Any] = {}
    for item, mask_extent in zip(items, mask_extents):
        if item is None:
            sliced_shape.append(1)
            continue
        whole = range(shape[len(slices)])
        if mask_extent not in (None, len(whole)):
            raise BadIndexError(f"a mask of {mask_extent} does not fit an axis of {len(whole)}")
        if has_arrays and not isinstance(item, slice):
            arrays[len(sliced_shape)] = _index_array(whole, item)
            item = slice(None)
        taken = _taken(whole, item)
        if isinstance(taken, range):
            sliced_shape.append(len(taken))
            slices.append(AxisSlice.of_range(taken))
        else:
            slices.append(AxisSlice(taken, 1))
    return Key(tuple(slices), tuple(sliced_shape), tuple(arrays), adjacent), list(arrays.values())


def _is_array(item: Any) -> bool:
    return isinstance(item, (TensorImpl, np.ndarray))


def _items(key: Any) -> tuple[list[Any], list[int | None]]:
    """The key's items, with each mask replaced by the positions of its true elements.

    The second list has, for each item that came from a mask, the length that its axis must have.
    """
    items: list[Any] = []
    mask_extents: list[int | None] = []
    for item in key if isinstance(key, tuple) else [key]:
        if isinstance(item, (list, tuple, range)):
            item = np.array(item, None if len(item) else np.int64)
        if _is_array(item) and item.dtype == np.bool_ and item.ndim:
            mask = _read(np.asarray, item, "a mask", "cw.where(mask, x, 0), or weight by the mask")
            items += np.nonzero(mask)
            mask_extents += mask.shape
        else:
            items.append(item)
            mask_extents.append(None)
    return items, mask_extents


def _read(function: Callable[[Any], Any], item: Any, what: str, remedy: str) -> Any:
    """`function(item)`, which reads on the host any tensor in it."""
    try:
        return function(item)
    except StateError:
        if modes.tracer is None:
            raise
        raise StateError(
            f"a tensor in {what} decides the result's shape, and its value cannot be read while "
            f"jit records; use {remedy}"
        ) from None


def _index_array(whole: range, item: Any) -> Any:
    """An integer, array or tensor as indices into `whole`. Those on the host are checked now."""
    if not _is_array(item):
        item = np.array(_taken(whole, item))
    if isinstance(item, np.ndarray) and item.dtype.kind in "iu":
        CheckIndices(len(whole), wraps=True).check_on_host(item)
    return item


def _taken(whole: range, item: Any) -> Any:
    """The position that an integer takes from `whole`, or the range that a slice does."""
    try:
        if isinstance(item, (bool, np.bool_)):  # NumPy would take it as a mask
            raise TypeError
        if isinstance(item, slice):
            return _read(whole.__getitem__, item, "a slice", "x[start + cw.arange(length)]")
        return whole[operator.index(item)]
    except IndexError:
        raise BadIndexError(f"index {item} is out of range for an axis of {len(whole)}") from None
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"an index is made of integers, slices, arrays, None and ...; got {item!r:.60}"
        ) from None
