"""Tensor's reductions as functions, which also take arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cudnnwrap.base.arguments import Ints
from cudnnwrap.graph.composed import reduction as composed
from cudnnwrap.tensor.functions.operands import to_tensor
from cudnnwrap.tensor.methods import refusing_dtype_and_out
from cudnnwrap.tensor.spellings import refusing_dim
from cudnnwrap.tensor.tensor import (
    Tensor,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@refusing_dtype_and_out
def sum(a: ArrayLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The sum of the elements. Integers and bools add up as int64.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.

    Example:
        >>> cw.sum([[1, 2], [3, 4]], axis=0).tolist()
        [4, 6]
    """
    return to_tensor(a).sum(axis, keepdims)


@refusing_dtype_and_out
def prod(a: ArrayLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The product of the elements. Integers and bools multiply as int64.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.
    """
    return to_tensor(a).prod(axis, keepdims)


@refusing_dtype_and_out
def mean(a: ArrayLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The mean of the elements. Integers and bools give float32.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.

    Example:
        >>> cw.mean([[1, 2], [3, 4]], axis=1, keepdims=True).tolist()
        [[1.5], [3.5]]
    """
    return to_tensor(a).mean(axis, keepdims)


@refusing_dtype_and_out
def var(
    a: ArrayLike, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    """The variance: `sum(abs(x - mean) ** 2) / (count - ddof)`.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        ddof: the divisor is the number of elements less this. PyTorch's default is 1.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.

    Example:
        >>> cw.var([1, 3], ddof=1).tolist()
        2.0
    """
    return to_tensor(a).var(axis, ddof=ddof, keepdims=keepdims)


@refusing_dtype_and_out
def std(
    a: ArrayLike, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    """The standard deviation: the square root of `var`.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        ddof: the divisor is the number of elements less this. PyTorch's default is 1.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.

    Example:
        >>> cw.std([1, 3]).tolist()
        1.0
    """
    return to_tensor(a).std(axis, ddof=ddof, keepdims=keepdims)


@refusing_dtype_and_out
def max(a: ArrayLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Equal values share the gradient.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.

    Example:
        >>> cw.max([[1, 2], [3, 4]], axis=1).tolist()
        [2, 4]
    """
    return to_tensor(a).max(axis, keepdims)


@refusing_dtype_and_out
def min(a: ArrayLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Equal values share the gradient.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.
    """
    return to_tensor(a).min(axis, keepdims)


@refusing_dim
def argmax(a: ArrayLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN, as int64.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: the axis to search. None gives a position in the flattened tensor.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.

    Example:
        >>> cw.argmax([[1, 5], [7, 7]], axis=1).tolist()
        [1, 0]
    """
    return to_tensor(a).argmax(axis, keepdims)


@refusing_dim
def argmin(a: ArrayLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN, as int64.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: the axis to search. None gives a position in the flattened tensor.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.
    """
    return to_tensor(a).argmin(axis, keepdims)


@refusing_dtype_and_out
def any(a: ArrayLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Whether some element is not 0. It is false if there are no elements.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.
    """
    return to_tensor(a).any(axis, keepdims)


@refusing_dtype_and_out
def all(a: ArrayLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Whether no element is 0. It is true if there are no elements.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.
    """
    return to_tensor(a).all(axis, keepdims)


@refusing_dim
def count_nonzero(a: ArrayLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """How many elements are not 0, as int64. NaN counts.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.
    """
    return to_tensor(a)._reduced(composed.count_nonzero, axis, keepdims)


@refusing_dim
def logsumexp(a: ArrayLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, computed so that large values do not overflow.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reduce. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Returns:
        A tensor of `a`'s shape, less the reduced axes.

    Example:
        >>> cw.logsumexp([1000.0, -np.inf]).tolist()
        1000.0
    """
    return to_tensor(a).logsumexp(axis, keepdims)


@refusing_dim
def cumsum(a: ArrayLike, axis: int | None = None) -> Tensor:
    """The running sums along an axis. Integers and bools add up as int64.

    A GPU adds in parts, so neighbouring sums of floats may be out of order by their rounding.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: None means along the flattened tensor.

    Returns:
        A tensor of `a`'s shape, or with no axis a vector.

    Example:
        >>> cw.cumsum([1, 2, 3]).tolist()
        [1, 3, 6]
    """
    return to_tensor(a).cumsum(axis)
