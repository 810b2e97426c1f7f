"""Tensor's views and `astype` as functions, which also take arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cudnnwrap.base.arguments import Ints, integers
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.graph.composed.axes import resolve_axes
from cudnnwrap.graph.ops import reduction
from cudnnwrap.tensor.functions.operands import to_tensor, to_tensors
from cudnnwrap.tensor.spellings import refusing_dim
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


permute_dims = transpose


def matrix_transpose(x: ArrayLike) -> Tensor:
    """A view with the last two axes exchanged, as `x.mT` gives.

    Args:
        x: a matrix, or a batch of them.
    """
    matrices = to_tensor(x)
    if matrices.ndim < 2:
        raise ShapeError(f"matrix_transpose needs at least two axes; got shape {matrices.shape}")
    return matrices.mT


def moveaxis(a: ArrayLike, source: Ints, destination: Ints) -> Tensor:
    """A view with some axes moved. The others keep their order.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        source: one axis or several to move.
        destination: the position of each in the result.

    Example:
        >>> cw.moveaxis(cw.zeros((8, 3, 32, 16)), 1, -1).shape
        (8, 32, 16, 3)
    """
    x = to_tensor(a)
    moved = resolve_axes(source, x.ndim, "moveaxis: source")
    places = resolve_axes(destination, x.ndim, "moveaxis: destination")
    if len(moved) != len(places):
        raise ArgumentError(
            f"moveaxis needs one destination for each source; got {destination} for {source}"
        )
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return x.transpose(order)


def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged, as PyTorch's `transpose` gives.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis1: one axis. A negative one counts from the end.
        axis2: the other.
    """
    return to_tensor(a).swapaxes(axis1, axis2)


@refusing_dim
def squeeze(a: ArrayLike, axis: Ints | None = None) -> Tensor:
    """A view without axes of length 1.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        axis: one or several to drop; a longer one raises, as in NumPy. None means all of length 1.
    """
    return to_tensor(a).squeeze(axis)


@refusing_dim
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


def broadcast_shapes(*shapes: Ints) -> Shape:
    """The shape that an elementwise op gives on operands of these shapes.

    Args:
        *shapes: each is one length, or one for each axis.

    Example:
        >>> cw.broadcast_shapes((3, 1), (4,))
        (3, 4)
    """
    checked = [integers(shape, "shape", least=0) for shape in shapes]
    result = reduction.broadcast_shapes([(), *checked])
    if result is None:
        raise ShapeError(f"shapes {' and '.join(map(str, checked))} do not broadcast")
    return result


def broadcast_arrays(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    """A view of each tensor in the shape that all broadcast to. Each keeps its type.

    Args:
        *arrays: tensors, or anything that `cw.tensor` takes.
    """
    tensors = to_tensors(arrays)
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x.broadcast_to(shape) for x in tensors)


def meshgrid(*arrays: ArrayLike, indexing: str = "xy", sparse: bool = False) -> tuple[Tensor, ...]:
    """The coordinates of every point of a grid, as views that take no memory.

    Args:
        *arrays: the coordinates along each axis. Each is flattened.
        indexing: with "ij", PyTorch's default, the grid's axes are in the order of the arrays.
            With "xy" the first two are exchanged, so that x runs along a picture's rows.
        sparse: whether each result has length 1 on the others' axes, ready to broadcast.

    Example:
        >>> [grid.tolist() for grid in cw.meshgrid([1, 2, 3], [4, 5])]
        [[[1, 2, 3], [1, 2, 3]], [[4, 4, 4], [5, 5, 5]]]
    """
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f'meshgrid: indexing must be "xy" or "ij"; got {indexing!r}')
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    vectors = to_tensors(arrays)
    lines = tuple(
        x.reshape([x.size if axis == own else 1 for axis in range(len(axes))])
        for x, own in zip(vectors, axes)
    )
    return lines if sparse else broadcast_arrays(*lines)


@refusing_dim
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
