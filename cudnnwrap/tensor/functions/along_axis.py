"""Reading from and adding to the positions that a tensor of indices names along one axis."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, StateError
from cudnnwrap.graph.composed import along_axis as composed
from cudnnwrap.graph.composed.axes import resolve_axis
from cudnnwrap.graph.ops.bounds_check import CheckIndices
from cudnnwrap.ir.expr.promotion import plain, promote
from cudnnwrap.tensor.spellings import refusing_dim
from cudnnwrap.tensor.tensor import Tensor, as_scalar, as_tensor, context_of, host_array, run

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


@refusing_dim
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Tensor:
    """Takes from each line along an axis the elements at that line's own indices.

    Args:
        arr: a tensor, or anything that `cw.tensor` takes.
        indices: integers with as many axes as `arr`, such as `argsort` gives. The other axes
            broadcast against those of `arr`. Negative indices count from the end.
        axis: None means along the flattened `arr`.

    Example:
        >>> cw.take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).tolist()
        [[2], [3]]
    """
    x = as_tensor(arr, context_of([arr, indices]))
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    x, indices, axis = _operands("take_along_axis", x, None, axis, indices)
    return run(composed.take_along_axis, x, indices, axis=axis)


def gather(
    input: ArrayLike,
    dim: int | None = None,
    index: ArrayLike | None = None,
    *,
    axis: int | None = None,
) -> Tensor:
    """PyTorch's form of `take_along_axis`: for `dim=1`, `out[i, j] = input[i, index[i, j]]`.

    Args:
        input: a tensor, or anything that `cw.tensor` takes.
        dim: the axis that is indexed.
        index: integers in the shape of the result. Its other axes may be shorter than those of
            `input`, and do not broadcast. Negative indices count from the end.
        axis: another name for `dim`.
    """
    x, index, axis = _operands("gather", input, dim, axis, index)
    return run(composed.gather, x, index, axis=axis)


def scatter_add(
    input: ArrayLike,
    dim: int | None = None,
    index: ArrayLike | None = None,
    src: ArrayLike | None = None,
    *,
    axis: int | None = None,
) -> Tensor:
    """`input` with values added at given places: for `dim=1`, `out[i, index[i, j]] += src[i, j]`.

    Values for the same place add up. The result has the promoted type of `input` and `src`.

    Args:
        input: a tensor, or anything that `cw.tensor` takes.
        dim: the axis that is indexed.
        index: integers with as many axes as `input`. Its other axes may be shorter than those of
            `input`, and do not broadcast. Negative indices count from the end.
        src: a value for each index. Any beyond the shape of `index` are left out.
        axis: another name for `dim`.

    Example:
        >>> cw.scatter_add(cw.zeros(3), 0, [2, 0, 2], [1.0, 2.0, 4.0]).tolist()
        [2.0, 0.0, 5.0]
    """
    x, index, axis, values = _operands("scatter_add", input, dim, axis, index, src=src)
    return run(composed.scatter_add, x, index, values, axis=axis)


def index_add(
    input: ArrayLike,
    dim: int | None = None,
    index: ArrayLike | None = None,
    source: ArrayLike | None = None,
    *,
    alpha: complex = 1,
    axis: int | None = None,
) -> Tensor:
    """`input` with whole slices added to it: for `dim=0`, `out[index[i]] += alpha * source[i]`.

    Slices for the same place add up. The result has the promoted type of `input` and `source`.

    Args:
        input: a tensor, or anything that `cw.tensor` takes.
        dim: the axis that is indexed.
        index: a vector of integers. Negative ones count from the end.
        source: a tensor in the shape of `input`, but with one slice for each index.
        alpha: a factor for `source`, which the result's type must hold.
        axis: another name for `dim`.

    Example:
        >>> cw.index_add(cw.zeros((2, 2)), 0, [1, 1], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [[0.0, 0.0], [4.0, 6.0]]
    """
    x, index, axis, values = _operands("index_add", input, dim, axis, index, source=source)
    if (alpha := plain(alpha)) == 1:
        return run(composed.index_add, x, index, values, axis=axis)
    dtype = promote([x.dtype, values.dtype]).widened
    if not dtype.is_inexact:
        dtype, alpha = DataType.INT64, integer(alpha, f"index_add: alpha, for {dtype},")
    factor = as_scalar(alpha, x._context, dtype)
    return run(composed.index_add, x, index, values, factor, axis=axis)


def one_hot(
    input: ArrayLike, num_classes: int = -1, dtype: DataType | DTypeLike = DataType.INT64
) -> Tensor:
    """For each label, a row of zeros with a one at that label.

    Args:
        input: integers of any shape, from 0 to below `num_classes`. Any other raises.
        num_classes: the length of the new last axis. -1 means one more than the largest label,
            which waits for the device and cannot be done under `jit`.
        dtype: the type of the result.

    Example:
        >>> cw.one_hot([2, 0], 3).tolist()
        [[0, 0, 1], [1, 0, 0]]
    """
    labels = _integers("one_hot", input)
    count = integer(num_classes, "one_hot: num_classes", least=-1)
    if count == -1:
        if not labels.size:
            raise ArgumentError("one_hot of no labels needs num_classes")
        try:
            count = max(int(labels.max()), 0) + 1
        except StateError as error:
            raise StateError(
                "one_hot: the result's shape depends on the labels, whose values are not known "
                "here; pass num_classes"
            ) from error
    if not isinstance(labels, Tensor):
        CheckIndices(count, are_labels=True).check_on_host(labels)
    return run(composed.one_hot, labels, count=count, dtype=DataType.of(dtype))


def _operands(call: str, input: Any, dim: Any, axis: Any, index: Any, **values: Any) -> list[Any]:
    """The checked input, index and axis, and then the `values` as tensors."""
    if (dim is None) == (axis is None):
        raise ArgumentTypeError(f"{call} needs either dim or axis; got dim={dim} and axis={axis}")
    for name, operand in {"index": index, **values}.items():
        if operand is None:
            raise ArgumentTypeError(f"{call} needs its argument {name}")
    context = context_of([input, index, *values.values()])
    x, index = as_tensor(input, context), _integers(call, index)
    axis = resolve_axis(dim if axis is None else axis, x.ndim, f"{call}: axis")
    if not isinstance(index, Tensor):
        CheckIndices(x.shape[axis], wraps=True).check_on_host(index)
    return [x, index, axis, *(as_tensor(each, context) for each in values.values())]


def _integers(call: str, given: Any) -> Any:
    """A tensor or a NumPy array of integers. An empty list is one too."""
    indices = given if isinstance(given, Tensor) else host_array(given)
    if not (indices.size or hasattr(given, "dtype")):
        return indices.astype(np.int64)
    dtype = DataType.of(indices.dtype)
    if dtype.is_inexact or dtype is DataType.BOOL:
        raise ArgumentTypeError(f"{call} needs integer indices; got {dtype}")
    return indices
