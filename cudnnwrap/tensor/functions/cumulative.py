"""Running sums and products, and differences."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError
from cudnnwrap.graph.composed import cumulative as composed
from cudnnwrap.graph.composed.axes import resolve_axis
from cudnnwrap.tensor.functions.operands import to_tensor
from cudnnwrap.tensor.impl import Function
from cudnnwrap.tensor.spellings import refusing_dim
from cudnnwrap.tensor.tensor import Tensor, as_tensor, run

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


@refusing_dim
def cumulative_sum(
    x: ArrayLike,
    axis: int | None = None,
    dtype: DataType | DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sums along an axis.

    Args:
        x: a tensor, or anything that `cw.tensor` takes.
        axis: it may be left out only for a vector.
        dtype: the type of the result, to which `x` is cast first. None means that of `x.sum()`.
        include_initial: whether the result starts with 0, and so is one longer.

    Example:
        >>> cw.cumulative_sum([1, 2, 3], include_initial=True).tolist()
        [0, 1, 3, 6]
    """
    return _cumulative(composed.cumulative_sum, x, axis, dtype, include_initial)


@refusing_dim
def cumulative_prod(
    x: ArrayLike,
    axis: int | None = None,
    dtype: DataType | DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running products along an axis. The derivatives are right even where a factor is 0.

    Args:
        x: a tensor, or anything that `cw.tensor` takes.
        axis: it may be left out only for a vector.
        dtype: the type of the result, to which `x` is cast first. None means that of `x.prod()`.
        include_initial: whether the result starts with 1, and so is one longer.

    Example:
        >>> cw.cumulative_prod([2, 3, 4], include_initial=True).tolist()
        [1, 2, 6, 24]
    """
    return _cumulative(composed.cumulative_prod, x, axis, dtype, include_initial)


@refusing_dim
def cumprod(
    a: ArrayLike, axis: int | None = None, dtype: DataType | DTypeLike | None = None
) -> Tensor:
    """`cumulative_prod`, under the name that goes with `cumsum`.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: None means along the flattened tensor.
        dtype: the type of the result, to which `a` is cast first. None means that of `a.prod()`.
    """
    return cumulative_prod(to_tensor(a).ravel() if axis is None else a, axis, dtype)


def _cumulative(function: Function, a: Any, axis: Any, dtype: Any, include_initial: bool) -> Tensor:
    x, call = to_tensor(a), function.__name__
    if axis is None and x.ndim > 1:
        raise ArgumentError(f"{call} of shape {x.shape} needs an axis; or call ravel() first")
    return run(
        function,
        x if x.ndim else x.ravel(),
        axis=resolve_axis(axis or 0, x.ndim or 1, f"{call}: axis"),
        dtype=None if dtype is None else DataType.of(dtype),
        include_initial=bool(include_initial),
    )


@refusing_dim
def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Tensor:
    """Each element less the one before it. For bools, whether the two differ.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        n: how often to take differences. Each time shortens the axis by one.
        axis: the axis along which they are taken.
        prepend, append: what is first joined before and after `a` along the axis: a number, or a
            tensor whose other axes are those of `a`.

    Example:
        >>> cw.diff([1, 4, 9], prepend=0).tolist()
        [1, 3, 5]
    """
    x, n = to_tensor(a), integer(n, "diff: n", least=0)
    axis = resolve_axis(axis, x.ndim, "diff: axis")
    # Python's floats would become float32, and so be rounded even beside float64.
    ends = [
        as_tensor(end, x._context, x.dtype if _adopts_type(end, x) else None)
        for end in (prepend, append)
        if end is not None
    ]
    return run(composed.diff, x, *ends, n=n, axis=axis, prepends=prepend is not None) if n else x


def _adopts_type(end: Any, x: Tensor) -> bool:
    return x.dtype.is_inexact and not hasattr(end, "dtype") and not np.iscomplexobj(end)
