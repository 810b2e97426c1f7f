"""The functions of `cw.linalg` that are not also in `cw`, or that differ from those there."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from cudnnwrap.base.arguments import Ints, integer, number
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.graph.composed import contraction, norms
from cudnnwrap.graph.composed.axes import Axes, resolve_axes, resolve_axis
from cudnnwrap.tensor.algorithms import with_choice
from cudnnwrap.tensor.functions import matrices
from cudnnwrap.tensor.functions.operands import to_tensor, to_tensors
from cudnnwrap.tensor.functions.views import moveaxis
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.spellings import refusing_dim
from cudnnwrap.tensor.tensor import Tensor, run

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


@refusing_dim
def vector_norm(
    x: ArrayLike, *, axis: Ints | None = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)`. Only the result can overflow, and at 0 its gradient is 0.

    Args:
        x: a tensor, or anything that `cw.tensor` takes. Integers and bools give float32.
        axis: one axis or several, which together make each vector. None means all.
        keepdims: whether the reduced axes stay, with length 1.
        ord: any number. Infinity gives the largest magnitude, minus infinity the smallest, and 0
            the number of elements that are not 0.

    Example:
        >>> cw.linalg.vector_norm([[3.0, 4.0], [0.0, 2.0]], axis=1).tolist()
        [5.0, 2.0]
    """
    order = number(ord, "the ord of a vector norm")
    return to_tensor(x)._reduced(norms.vector_norm, axis, keepdims, order=order)


def matrix_norm(x: ArrayLike, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """The norm of each matrix. Orders 2, -2 and "nuc" need singular values, and are left out.

    Args:
        x: a matrix, or a batch of them.
        keepdims: whether the last two axes stay, with length 1.
        ord: "fro" is the root of the sum of squares. 1 is the largest sum of a column's
            magnitudes, and infinity that of a row's. -1 and minus infinity are the smallest.

    Example:
        >>> cw.linalg.matrix_norm([[1.0, -2.0], [3.0, 4.0]], ord=1).tolist()
        6.0
    """
    a = to_tensor(x)
    if a.ndim < 2:
        raise ShapeError(f"matrix_norm needs at least two axes; got shape {a.shape}")
    return _matrix_norm("matrix_norm", a, ord, (a.ndim - 2, a.ndim - 1), keepdims)


@refusing_dim
def norm(
    x: ArrayLike, ord: float | str | None = None, axis: Ints | None = None, keepdims: bool = False
) -> Tensor:
    """NumPy's `norm`: `vector_norm` along one axis, and `matrix_norm` along two.

    Args:
        x: a tensor, or anything that `cw.tensor` takes.
        ord: as those two take it. None means the root of the sum of squares, over any axes.
        axis: one axis, or those of the rows and of the columns. None means all.
        keepdims: whether the reduced axes stay, with length 1.

    Example:
        >>> cw.linalg.norm([3.0, -4.0]).tolist(), cw.linalg.norm([3.0, -4.0], 1).tolist()
        (5.0, 7.0)
    """
    a = to_tensor(x)
    axes = resolve_axes(axis, a.ndim, "norm: axis")
    if ord is None or len(axes) == 1:
        order = 2 if ord is None else number(ord, "the ord of a vector norm")
        return vector_norm(a, axis=axes, keepdims=keepdims, ord=order)
    if len(axes) != 2:
        raise ShapeError(
            f"norm with ord={ord!r} needs one axis or two; got axes {axes} of shape {a.shape}; "
            "vector_norm takes any number"
        )
    return _matrix_norm("norm", a, ord, axes, keepdims)


def _matrix_norm(call: str, x: Tensor, ord: float | str, axes: Axes, keepdims: bool) -> Tensor:
    if ord == "fro":
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        raise ArgumentError(
            f"{call}: ord={ord!r} of a matrix needs its singular values, and decompositions are "
            'left out; for the root of the sum of squares, use ord="fro"'
        )
    if ord not in (1, -1, math.inf, -math.inf):
        raise ArgumentError(
            f'{call}: the ord of a matrix is "fro", 1, -1, inf or -inf; got {ord!r}'
        )
    axes = axes if ord in (1, -1) else axes[::-1]
    return run(norms.operator_norm, x, axes=axes, keepdims=bool(keepdims), order=float(ord))


@refusing_dim
def cross(x1: ArrayLike, x2: ArrayLike, *, axis: int = -1) -> Tensor:
    """The cross products of vectors of length 3.

    Args:
        x1, x2: tensors whose other axes broadcast.
        axis: the axis of the vectors in each, and in the result.

    Example:
        >>> cw.linalg.cross([1, 0, 0], [0, 1, 0]).tolist()
        [0, 0, 1]
    """
    tensors = to_tensors([x1, x2])
    axes = tuple([resolve_axis(axis, x.ndim, "cross: axis") for x in tensors])
    products = run(contraction.cross, *tensors, axes=axes)
    return products if axis == -1 else moveaxis(products, -1, axis)


def diagonal(x: ArrayLike, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix in the last two axes.

    Args:
        x: a matrix, or a batch of them.
        offset: how far above the main diagonal it is; negative for below.
    """
    return matrices.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, *, offset: int = 0, dtype: DataType | DTypeLike | None = None) -> Tensor:
    """The sum of a diagonal of each matrix in the last two axes.

    Args:
        x: a matrix, or a batch of them.
        offset: how far above the main diagonal it is; negative for below.
        dtype: the type of the result, to which `x` is cast first. None means that of `x.sum()`.
    """
    return matrices.trace(x, offset, -2, -1, dtype)


def outer(x1: ArrayLike, x2: ArrayLike) -> Tensor:
    """The matrix of all products `x1[i] * x2[j]`.

    Args:
        x1, x2: vectors. `cw.outer` takes any shapes, and flattens them.
    """
    a, b = to_tensors([x1, x2])
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"linalg.outer needs two vectors; got shapes {a.shape} and {b.shape}")
    return run(contraction.outer, a, b)


def matrix_power(x: ArrayLike, n: int) -> Tensor:
    """The product of `n` copies of a matrix. It follows `autocast`.

    Args:
        x: a square matrix, or a batch of them.
        n: at least 0, which gives the identity.

    Example:
        >>> cw.linalg.matrix_power([[1, 1], [1, 0]], 10).tolist()
        [[89, 55], [55, 34]]
    """
    a, n = to_tensor(x), integer(n, "matrix_power: n")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"matrix_power needs square matrices; got shape {a.shape}")
    if n < 0:
        raise ArgumentError(f"matrix_power: n={n} needs an inverse, and solvers are left out")
    return run(with_choice(contraction.matrix_power), a, n=n, autocast=modes.autocast)
