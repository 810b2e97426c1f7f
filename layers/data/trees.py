"""A batch's inputs or targets as a tree: an array, or a tuple or dict of trees."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.data.errors import DataError
from layers.state import Array, host_array

Tree = Any

_BYTES_IN_A_CHUNK = 4 << 20
"""Bounds the copy that is made of an array which has gaps, or is being converted."""
_NARROWER = {"d": np.float32, "D": np.complex64}


def mapped(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """The tree of `function` of each leaf, and of the same leaf of the others. None stays None."""
    if isinstance(tree, dict):
        return {key: mapped(function, x, *(o[key] for o in others)) for key, x in tree.items()}
    if isinstance(tree, (tuple, list)):
        rebuild = getattr(tree, "_make", type(tree))  # a named tuple has _make
        return rebuild([mapped(function, *parts) for parts in zip(tree, *others, strict=True)])
    return None if tree is None else function(tree, *others)


def named_leaves(tree: Tree, name: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with the expression that reaches it, such as `inputs['mask']`."""
    if isinstance(tree, (dict, tuple, list)):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from named_leaves(part, f"{name}[{key!r}]")
    elif tree is not None:
        yield name, tree


def length(tree: Tree) -> int:
    """The number of samples in a tree whose leaves are known to agree on it."""
    while isinstance(tree, (dict, tuple, list)):
        tree = next(iter(tree.values() if isinstance(tree, dict) else tree))
    return len(tree)


def rows(tree: Tree, which: slice | Array) -> Tree:
    """Some samples of a tree."""
    return mapped(lambda x: x[which], tree)


def row_chunks(array: Array) -> list[Array]:
    """Views of the array's rows, a few megabytes in each."""
    count = max(_BYTES_IN_A_CHUNK // max(array[:1].nbytes, 1), 1)
    return [array[start : start + count] for start in range(0, len(array), count)]


def checksum(tree: Tree, start: int = 0) -> int:
    """A CRC-32 of the arrays' elements in row-major order, which goes on from `start`."""
    for _, array in named_leaves(tree, ""):
        for chunk in row_chunks(array):
            start = zlib.crc32(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data, start)
    return start


def common_length(inputs: Tree, targets: Tree) -> int:
    """The number of samples. It raises unless each array has a row for each, and there are some."""
    arrays = [*named_leaves(inputs, "inputs"), *named_leaves(targets, "targets")]
    lengths = {x.shape[:1] for _, x in arrays}
    if len(lengths) != 1 or lengths <= {(), (0,)} or not any(named_leaves(inputs, "")):
        shapes = ", ".join(f"{name} has shape {x.shape}" for name, x in arrays) or "there are none"
        raise DataError(
            f"each array needs one row for each sample, and a sample at least, but {shapes}; "
            "several arrays go in a tuple or a dict, and samples of different lengths need padding"
        )
    return len(arrays[0][1])


def as_arrays(value: Any, name: str) -> Tree:
    """The user's tuples and dicts with a NumPy array of numbers for each other part."""
    if isinstance(value, Mapping):
        return {key: as_arrays(part, f"{name}[{key!r}]") for key, part in value.items()}
    if isinstance(value, tuple):
        parts = [as_arrays(part, f"{name}[{key}]") for key, part in enumerate(value)]
        return getattr(value, "_make", tuple)(parts)
    if value is None:
        return None
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise DataError(f"{name} has masked values; choose what stands for them with filled()")
    try:
        array = value.numpy() if isinstance(value, cw.Tensor) else host_array(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} makes no NumPy array: {error}") from error
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise DataError(
            f"{name} must hold numbers; got {array.dtype}. To number the names of classes, use "
            "np.unique(names, return_inverse=True)"
        )
    return array


def in_single_precision(array: Array) -> Array:
    """The array as float32 if it is float64, and as complex64 if it is complex128."""
    if (narrow := _NARROWER.get(array.dtype.char)) is None:
        return array
    with np.errstate(over="ignore"):  # training names an input that is not finite
        return array.astype(narrow)


def call_on(function: Callable[..., Any], inputs: Tree) -> Any:
    """Call a network: a tuple gives its positional arguments, and a dict its keywords."""
    if isinstance(inputs, dict):
        return function(**inputs)
    return function(*inputs) if isinstance(inputs, tuple) else function(inputs)
