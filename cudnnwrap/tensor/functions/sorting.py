"""Sorting, and taking the largest or smallest few."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.graph.composed import sorting as composed
from cudnnwrap.graph.composed.axes import resolve_axis
from cudnnwrap.tensor.functions.operands import to_tensor, with_axis
from cudnnwrap.tensor.spellings import refusing_dim
from cudnnwrap.tensor.tensor import Tensor, run, run_all

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Tensor
    indices: Tensor


@refusing_dim
def sort(
    x: ArrayLike, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The values in order along an axis. Each one's gradient goes back to where it came from.

    NaN comes last in both directions, and -0.0 equals 0.0.

    Args:
        x: real numbers or bools.
        axis: None sorts the flattened tensor.
        descending: whether the largest value comes first.
        stable: it changes nothing, since equal values always keep their order.

    Returns:
        The values alone, unlike in PyTorch. `topk` with the axis's length gives the indices too.

    Example:
        >>> cw.sort([2.0, np.nan, 1.0]).tolist()
        [1.0, 2.0, nan]
    """
    x, axis = with_axis(x, axis)
    return run(composed.sort, x, axis=axis, descending=bool(descending))


@refusing_dim
def argsort(
    x: ArrayLike, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The int64 indices that put the values in the order of `sort`.

    Args:
        x: real numbers or bools.
        axis: None sorts the flattened tensor.
        descending: whether the largest value comes first.
        stable: it changes nothing, since equal values always keep their order.

    Returns:
        A tensor of `x`'s shape, or with no axis a vector.

    Example:
        >>> cw.argsort([5, 7, 5], descending=True).tolist()
        [1, 0, 2]
    """
    x, axis = with_axis(x, axis)
    return run(composed.argsort, x, axis=axis, descending=bool(descending))


def topk(
    input: ArrayLike,
    k: int,
    dim: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    *,
    axis: int | None = None,
) -> TopK:
    """The `k` largest or smallest values along an axis, with their indices.

    NaN counts as the largest value, as in PyTorch. Of equal values, the earlier comes first.

    Args:
        input: real numbers or bools.
        k: how many to take, from 0 to the axis's length.
        dim: the axis. None means the last.
        largest: if false, the smallest values are taken.
        sorted: it changes nothing, since the most extreme value always comes first.
        axis: another name for `dim`.

    Returns:
        The named pair `(values, indices)`, with `k` as the axis's length. The values are
        differentiable, and the indices are int64.

    Example:
        >>> values, indices = cw.topk([1, 9, 4], 2)
        >>> values.tolist(), indices.tolist()
        ([9, 4], [1, 2])
    """
    if dim is not None and axis is not None:
        raise ArgumentError(f"topk takes dim or axis, not both; got {dim} and {axis}")
    x, k = to_tensor(input), integer(k, "topk: k", least=0)
    given = dim if axis is None else axis
    axis = resolve_axis(-1 if given is None else given, x.ndim)
    if k > x.shape[axis]:
        raise ShapeError(
            f"topk: k is {k}, but axis {axis} of shape {x.shape} has only {x.shape[axis]} elements"
        )
    return TopK(*run_all(composed.topk, x, count=k, axis=axis, largest=bool(largest)))
