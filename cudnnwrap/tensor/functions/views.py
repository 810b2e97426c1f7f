"""Tensor's views and `astype` as functions, which also take arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cudnnwrap.base.arguments import Ints
from cudnnwrap.base.enums import DataType
from cudnnwrap.tensor.functions.operands import to_tensor
from cudnnwrap.tensor.tensor import (
    Tensor,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


def reshape(a: ArrayLike, shape: Ints) -> Tensor:
    """The same elements, in row-major order, with another shape.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        shape: the new lengths. One may be -1, and is then worked out.

    Returns:
        A view where the layout allows one, and otherwise a copy.

    Example:
        >>> cw.reshape([1, 2, 3, 4], (2, -1)).tolist()
        [[1, 2], [3, 4]]
    """
    return to_tensor(a).reshape(shape)


def ravel(a: ArrayLike) -> Tensor:
    """The elements as a vector, in row-major order.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.

    Returns:
        A view where the layout allows one, and otherwise a copy.
    """
    return to_tensor(a).ravel()


def transpose(a: ArrayLike, axes: Ints | None = None) -> Tensor:
    """A view with all axes permuted, as in NumPy. `swapaxes` exchanges two.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axes: for each axis of the result, which axis of `a` it is. None reverses them.

    Example:
        >>> cw.transpose([[1, 2], [3, 4]]).tolist()
        [[1, 3], [2, 4]]
    """
    return to_tensor(a).transpose(axes)


def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged, as PyTorch's `transpose` gives.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis1: one axis. A negative one counts from the end.
        axis2: the other.
    """
    return to_tensor(a).swapaxes(axis1, axis2)


def squeeze(a: ArrayLike, axis: Ints | None = None) -> Tensor:
    """A view without axes of length 1.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one or several to drop; a longer one raises, as in NumPy. None means all of length 1.
    """
    return to_tensor(a).squeeze(axis)


def expand_dims(a: ArrayLike, axis: Ints) -> Tensor:
    """A view with new axes of length 1, as PyTorch's `unsqueeze` gives.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: the position of each new axis in the result.

    Example:
        >>> cw.expand_dims([1, 2], -1).tolist()
        [[1], [2]]
    """
    return to_tensor(a).expand_dims(axis)


def broadcast_to(a: ArrayLike, shape: Ints) -> Tensor:
    """A view that repeats elements without copying them.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        shape: the result's. It may add leading axes, and lengthen those of length 1. No length may
            be -1.
    """
    return to_tensor(a).broadcast_to(shape)


def flip(a: ArrayLike, axis: Ints | None = None) -> Tensor:
    """A view with the elements in reverse order.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one axis or several to reverse. None means all.
    """
    return to_tensor(a).flip(axis)


def real(a: ArrayLike) -> Tensor:
    """A view of the real parts. A real tensor gives its own values.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
    """
    return to_tensor(a).real


def imag(a: ArrayLike) -> Tensor:
    """A view of the imaginary parts. A real tensor gives zeros.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
    """
    return to_tensor(a).imag


def astype(a: ArrayLike, dtype: DataType | DTypeLike) -> Tensor:
    """Converts each element to another type. Derivatives flow through.

    From a float to an integer it truncates towards 0 and saturates, and NaN gives 0.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        dtype: a `DataType`, or anything that NumPy takes as a dtype.

    Example:
        >>> cw.astype([-1.5, 2.9, 300.0], "uint8").tolist()
        [0, 2, 255]
    """
    return to_tensor(a).astype(dtype)
