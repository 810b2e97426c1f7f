"""Taking, joining, splitting, padding and repeating, with NumPy's names."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cudnnwrap.base.arguments import Ints, integer, integers
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.graph.composed import indexing
from cudnnwrap.graph.composed import shaping as composed
from cudnnwrap.graph.composed.axes import resolve_axis
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops import slicing
from cudnnwrap.tensor.functions.operands import to_tensor
from cudnnwrap.tensor.indexing import resolve_key
from cudnnwrap.tensor.tensor import (
    Tensor,
    as_tensor,
    context_of,
    run,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def take(a: ArrayLike, indices: ArrayLike, axis: int | None = None) -> Tensor:
    """Copies the elements at given positions along one axis.

    Args:
        a: a tensor, or anything that `cw.tensor` takes. In a formula of `cw.update` it may be a
            symbol with one axis, and `indices` is then one Python integer.
        indices: integers of any shape. Negative ones count from the end.
        axis: None means along the flattened `a`.

    Returns:
        A tensor of `a`'s shape, with that of `indices` in place of the axis.

    Example:
        >>> cw.take([[1, 2], [3, 4]], [-1, 0], axis=1).tolist()
        [[2, 1], [4, 3]]
    """
    if isinstance(a, Node):
        return _element_of_symbol(a, indices)
    x, axis = _with_axis(a, axis)
    if (indices if isinstance(indices, Tensor) else np.asarray(indices)).dtype == np.bool_:
        raise ArgumentTypeError("take needs integer indices; for a mask, write a[mask]")
    return _index_along(x, axis, indices)


def _element_of_symbol(a: Node, index: Any) -> Node:
    if a.ndim != 1:
        raise ShapeError(f"take: in a formula, the symbol must have one axis; got shape {a.shape}")
    key, _ = resolve_key(integer(index, "take: in a formula, the index"), a.shape)
    return indexing.get(a, key=key)


def concatenate(arrays: Iterable[ArrayLike], axis: int | None = 0) -> Tensor:
    """Joins tensors along an axis that they have. The result has their promoted dtype.

    Args:
        arrays: one or more tensors or arrays, whose shapes differ only along `axis`.
        axis: with None, each is flattened first.

    Example:
        >>> cw.concatenate([[1, 2], [3]]).tolist()
        [1, 2, 3]
    """
    parts = [x.ravel() if axis is None else x for x in _all_of(arrays, "concatenate")]
    return run(slicing.concatenate, *parts, axis=resolve_axis(axis or 0, parts[0].ndim))


def stack(arrays: Iterable[ArrayLike], axis: int = 0) -> Tensor:
    """Joins tensors along a new axis. The result has their promoted dtype.

    Args:
        arrays: one or more tensors or arrays of one shape.
        axis: the position of the new axis in the result.

    Example:
        >>> cw.stack([[1, 2], [3, 4]], axis=1).tolist()
        [[1, 3], [2, 4]]
    """
    parts = _all_of(arrays, "stack")
    shapes = dict.fromkeys(x.shape for x in parts)
    if len(shapes) > 1:
        raise ShapeError(f"stack needs one shape; got {' and '.join(map(str, shapes))}")
    return concatenate([x.expand_dims(axis) for x in parts], axis)


def split(a: ArrayLike, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Cuts a tensor into views along one axis.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        indices_or_sections: the number of equal parts, as in NumPy (PyTorch takes their length); or
            a sequence of the positions at which to cut.
        axis: the axis to cut.

    Example:
        >>> [part.tolist() for part in cw.split(cw.arange(5), [1, 3])]
        [[0], [1, 2], [3, 4]]
    """
    x = to_tensor(a)
    axis = resolve_axis(axis, x.ndim)
    extent = x.shape[axis]
    if np.ndim(indices_or_sections):
        cuts = integers(np.asarray(indices_or_sections).tolist(), "the positions")
    else:
        count = integer(indices_or_sections, "sections", least=1)
        if extent % count:
            raise ShapeError(f"split: an axis of {extent} does not make {count} equal parts")
        cuts = tuple(extent // count * part for part in range(1, count))
    return [_index_along(x, axis, slice(*ends)) for ends in itertools.pairwise([0, *cuts, extent])]


def pad(
    array: ArrayLike,
    pad_width: int | Sequence[Ints],
    mode: str = "constant",
    constant_values: ArrayLike = 0,
) -> Tensor:
    """Adds elements before and after each axis, as NumPy's `pad` does.

    Args:
        array: a tensor, or anything that `cw.tensor` takes.
        pad_width: one number, one (before, after) pair for all axes, or a pair for each axis
            in order.
        mode: "constant"; "edge" repeats the end element; "reflect" mirrors about it; "symmetric"
            mirrors and repeats it too; "wrap" continues from the other end.
        constant_values: the one number with which "constant" pads.

    Example:
        >>> cw.pad([1, 2, 3], (2, 1)).tolist()
        [0, 0, 1, 2, 3, 0]
        >>> cw.pad([1, 2, 3], (2, 1), "reflect").tolist()
        [3, 2, 1, 2, 3, 2]
    """
    x = to_tensor(array)
    try:
        pairs = np.broadcast_to(np.asarray(pad_width), (x.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(f"pad: the widths {pad_width} do not fit shape {x.shape}") from None
    widths = tuple(integers(pair, "pad_width", least=0) for pair in pairs)
    if mode not in composed.PAD_MODES:
        raise ArgumentError(
            f"pad: mode must be one of {', '.join(composed.PAD_MODES)}; got {mode!r}"
        )
    if mode != "constant":
        return run(composed.pad, x, widths=widths, mode=mode)
    value = as_tensor(constant_values, x._context, x.dtype)
    if value.shape:
        raise ShapeError(f"pad: constant_values must be one number; got shape {value.shape}")
    return run(composed.pad, x, value, widths=widths, mode=mode)


def repeat(a: ArrayLike, repeats: Ints, axis: int | None = None) -> Tensor:
    """Repeats each element along an axis, as PyTorch's `repeat_interleave` does.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        repeats: one count, or one for each position along the axis.
        axis: None means along the flattened `a`.

    Example:
        >>> cw.repeat([1, 2], 2).tolist()
        [1, 1, 2, 2]
    """
    x, axis = _with_axis(a, axis)
    counts = integers(np.asarray(repeats).ravel().tolist(), "repeats", least=0)
    if len(counts) == 1:
        return run(composed.repeat, x, repeats=counts[0], axis=axis)
    if len(counts) != x.shape[axis]:
        raise ShapeError(f"repeat: {len(counts)} counts for an axis of {x.shape[axis]}")
    return take(x, np.repeat(np.arange(len(counts)), counts), axis)


def tile(a: ArrayLike, reps: Ints) -> Tensor:
    """Repeats a whole tensor, as PyTorch's `repeat` does.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        reps: a count for each of the last axes. More counts than axes add leading axes.

    Example:
        >>> cw.tile([1, 2], 2).tolist()
        [1, 2, 1, 2]
    """
    return run(composed.tile, a, reps=integers(reps, "reps", least=0))


def _with_axis(a: ArrayLike, axis: int | None) -> tuple[Tensor, int]:
    """The tensor and the checked axis; with no axis, the flattened tensor and 0."""
    x = to_tensor(a)
    return (x.ravel(), 0) if axis is None else (x, resolve_axis(axis, x.ndim))


def _index_along(x: Tensor, axis: int, index: Any) -> Tensor:
    """`x[:, ..., :, index]`, with `axis` colons."""
    return x[*[slice(None)] * axis, index]


def _all_of(arrays: Iterable[Any], call: str) -> list[Tensor]:
    """The operands of `call` as tensors of one handler."""
    given = list(arrays)
    if not given:
        raise ArgumentError(f"{call} needs at least one tensor")
    context = context_of(given)
    return [as_tensor(x, context) for x in given]
