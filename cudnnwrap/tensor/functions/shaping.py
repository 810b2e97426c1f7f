"""Taking, joining, splitting, padding, repeating and rolling, with NumPy's names."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cudnnwrap.base.arguments import Ints, integer, integers
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from cudnnwrap.graph.composed import indexing
from cudnnwrap.graph.composed import shaping as composed
from cudnnwrap.graph.composed.axes import resolve_axis
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops import slicing
from cudnnwrap.tensor.functions.operands import to_tensor, to_tensors, with_axis
from cudnnwrap.tensor.indexing import resolve_key
from cudnnwrap.tensor.spellings import refusing_dim
from cudnnwrap.tensor.tensor import (
    Tensor,
    as_tensor,
    run,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@refusing_dim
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
    x, axis = with_axis(a, axis)
    if (indices if isinstance(indices, Tensor) else np.asarray(indices)).dtype == np.bool_:
        raise ArgumentTypeError("take needs integer indices; for a mask, write a[mask]")
    return _index_along(x, axis, indices)


def _element_of_symbol(a: Node, index: Any) -> Node:
    if a.ndim != 1:
        raise ShapeError(f"take: in a formula, the symbol must have one axis; got shape {a.shape}")
    key, _ = resolve_key(integer(index, "take: in a formula, the index"), a.shape)
    return indexing.get(a, key=key)


@refusing_dim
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


concat = concatenate


@refusing_dim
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


@refusing_dim
def unstack(x: ArrayLike, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along an axis, which undoes `stack`, as PyTorch's `unbind` does.

    Args:
        x: a tensor, or anything that `cw.tensor` takes.
        axis: the axis that the views lack.

    Example:
        >>> [column.tolist() for column in cw.unstack([[1, 2], [3, 4]], axis=1)]
        [[1, 3], [2, 4]]
    """
    whole = to_tensor(x)
    axis = resolve_axis(axis, whole.ndim, "unstack: axis")
    return tuple(_index_along(whole, axis, at) for at in range(whole.shape[axis]))


@refusing_dim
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
        raise ShapeError(
            f"pad: the widths {pad_width} do not fit shape {x.shape}; as in NumPy, give a "
            "(before, after) pair for each axis, from the first to the last"
        ) from None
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


@refusing_dim
def repeat(
    a: ArrayLike, repeats: ArrayLike, axis: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeats each element along an axis, as PyTorch's `repeat_interleave` does.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        repeats: one count, or one for each position along the axis.
        axis: None means along the flattened `a`.
        output_size: the sum of the counts. With it, a tensor of counts is not read on the host,
            so that it works under `jit`. A wrong sum is then reported as a bad index.

    Example:
        >>> cw.repeat([1, 2], 2).tolist()
        [1, 1, 2, 2]
    """
    x, axis = with_axis(a, axis)
    extent = x.shape[axis]
    if isinstance(repeats, Tensor) and output_size is not None:
        _check_counts(repeats.size, extent)
        size = integer(output_size, "repeat: output_size", least=0)
        each = repeats.ravel().broadcast_to(extent)
        return run(composed.repeat_by_counts, x, each, axis=axis, size=size)
    try:
        counts = np.asarray(repeats).ravel()
    except StateError as error:
        raise StateError(
            "repeat: the result's shape depends on the counts, whose values are not known here; "
            "pass their sum as output_size"
        ) from error
    if counts.size and counts.dtype.kind not in "iub":
        raise ArgumentTypeError(f"repeats must be integers; got {counts.dtype}")
    _check_counts(counts.size, extent)
    integer(int(counts.min(initial=0)), "each of repeats", least=0)
    if counts.size == 1:
        result = run(composed.repeat, x, repeats=int(counts[0]), axis=axis)
    else:
        result = take(x, np.repeat(np.arange(extent), counts.astype(np.int64)), axis)
    if output_size not in (None, result.shape[axis]):
        raise ShapeError(f"repeat: the counts add up to {result.shape[axis]}, not {output_size}")
    return result


def _check_counts(count: int, extent: int) -> None:
    if count not in (1, extent):
        raise ShapeError(f"repeat: {count} counts for an axis of {extent}")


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


@refusing_dim
def roll(a: ArrayLike, shift: Ints, axis: Ints | None = None) -> Tensor:
    """Moves the elements along axes. Those that leave at one end come back at the other.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        shift: how many places they move towards the end: one number, or one for each axis.
        axis: one axis or several. None rolls the flattened `a`, and restores its shape.

    Example:
        >>> cw.roll([1, 2, 3, 4], 1).tolist()
        [4, 1, 2, 3]
    """
    x, shifts = to_tensor(a), integers(shift, "shift")
    if axis is None:
        return run(composed.roll, x, shifts=(sum(shifts) % (x.size or 1),), axes=None)
    axes = [resolve_axis(each, x.ndim, "roll: axis") for each in integers(axis, "axis")]
    if len(shifts) == 1 or len(axes) == 1:
        axes, shifts = axes * len(shifts), shifts * len(axes)
    if len(shifts) != len(axes):
        raise ArgumentError(f"roll needs one shift, or one for each axis; got {shift} for {axis}")
    totals = dict.fromkeys(axes, 0)
    for one, places in zip(axes, shifts):
        totals[one] = (totals[one] + places) % (x.shape[one] or 1)
    return run(composed.roll, x, shifts=tuple(totals.values()), axes=tuple(totals))


def _index_along(x: Tensor, axis: int, index: Any) -> Tensor:
    """`x[:, ..., :, index]`, with `axis` colons."""
    return x[*[slice(None)] * axis, index]


def _all_of(arrays: Iterable[Any], call: str) -> list[Tensor]:
    """The operands of `call` as tensors of one handler."""
    given = list(arrays)
    if not given:
        raise ArgumentError(f"{call} needs at least one tensor")
    return to_tensors(given)
