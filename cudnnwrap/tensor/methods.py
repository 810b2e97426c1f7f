"""The methods that a tensor shares with NumPy's arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from cudnnwrap.base.arguments import Ints, integers, number
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.errors import ArgumentTypeError, ShapeError
from cudnnwrap.graph.composed import basic, indexing, prod, reduction, statistics
from cudnnwrap.graph.composed.axes import resolve_axes, resolve_axis
from cudnnwrap.graph.ops import layout
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.tensor.basic_keys import resolve_basic_key
from cudnnwrap.tensor.impl import Function, TensorImpl
from cudnnwrap.tensor.indexing import resolve_key
from cudnnwrap.tensor.spellings import (
    as_flatten,
    is_loading_method,
    refuse_pytorch_keywords,
    refusing_dim,
)

T = TypeVar("T")
P = ParamSpec("P")


def refusing_dtype_and_out(function: Callable[P, T]) -> Callable[P, T]:
    """Lets a reduction take `dtype=None` and `out=None`, and refuses any other value by name.

    NumPy's reductions, such as `np.sum(tensor)`, call the method of their name with these two.
    It also does what `refusing_dim` does.
    """

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if kwargs:
            refuse_pytorch_keywords(function.__name__, kwargs)
        if "out" in kwargs or "dtype" in kwargs:
            for name, remedy in (("dtype", "call astype() first"), ("out", "use its result")):
                if kwargs.pop(name, None) is not None:
                    call = function.__name__
                    raise ArgumentTypeError(f"{call} of a tensor takes no {name}; {remedy}")
        return function(*args, **kwargs)

    return checked


def _refuse_other_tensor(call: str, axis: object) -> None:
    if isinstance(axis, TensorImpl) and (axis._descriptor.ndim or axis.dtype.is_inexact):
        raise ArgumentTypeError(f"{call} takes an axis; for two tensors, use cw.{call}imum(x, y)")


class ArrayMethods(TensorImpl, Generic[T]):
    """A base of Tensor. T is Tensor, which cannot be imported here without a cycle."""

    __slots__ = ()

    def _run(self, function: Function, *operands: Any, **options: Any) -> T:
        """Runs a function of nodes on this tensor and further operands."""
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        """The length of each axis: for pictures (N, C, H, W), whatever the layout in memory."""
        return self._descriptor.shape

    @property
    def ndim(self) -> int:
        """The number of axes; 0 for a single number."""
        return len(self._descriptor.shape)

    @property
    def size(self) -> int:
        """The number of elements, as in NumPy. PyTorch's `size()` is `shape`."""
        if is_loading_method(sys._getframe().f_back):
            raise ArgumentTypeError(
                "size is the number of elements, and no method; use x.shape for PyTorch's "
                "x.size(), and x.shape[0] for x.size(0)"
            )
        return self._descriptor.size

    # Views, which share the memory.

    def __getitem__(self, key: Any) -> T:
        """Indexes as NumPy does: integers and slices give a view, arrays and masks a copy."""
        if (resolved := resolve_basic_key(key, self.shape)) is not None:
            return self._run(indexing.get, key=resolved)
        resolved, indices = resolve_key(key, self.shape)
        return self._run(indexing.get, *indices, key=resolved)

    def reshape(self, *shape: Ints) -> T:
        """The same elements, in row-major order, with another shape. It copies only if it must.

        Args:
            *shape: the new lengths, one by one or as a sequence. One may be -1, and is then worked
                out.

        Example:
            >>> cw.arange(6).reshape(2, -1).tolist()
            [[0, 1, 2], [3, 4, 5]]
        """
        lengths = integers(shape[0] if len(shape) == 1 else shape, "shape")
        return self._run(layout.reshape, shape=lengths)

    def ravel(self) -> T:
        """The elements as a vector, in row-major order. It copies only if it must."""
        return self._run(layout.reshape, shape=(self._descriptor.size,))

    flatten = as_flatten(ravel)

    def transpose(self, *axes: Ints | None) -> T:
        """A view with all axes permuted, as in NumPy. PyTorch's `transpose` is `swapaxes`.

        Args:
            *axes: for each axis of the result, which axis it was, one by one or as a sequence. With
                none, they are reversed.

        Example:
            >>> cw.zeros((8, 3, 32, 16)).transpose(0, 2, 3, 1).shape
            (8, 32, 16, 3)
        """
        given = axes[0] if len(axes) == 1 else axes or None
        order = None if given is None else resolve_axes(given, self.ndim)
        if order and len(order) == 2 < self.ndim:
            raise ShapeError(
                f"transpose needs all {self.ndim} axes of shape {self.shape} in their new order; "
                f"for PyTorch's, which exchanges two, use x.swapaxes{integers(given, 'axes')}"
            )
        return self._run(layout.transpose, axes=order)

    def swapaxes(self, axis1: int, axis2: int) -> T:
        """A view with two axes exchanged, as PyTorch's `transpose` gives.

        Args:
            axis1: one axis. A negative one counts from the end.
            axis2: the other.
        """
        axes = list(range(self.ndim))
        a, b = resolve_axis(axis1, len(axes)), resolve_axis(axis2, len(axes))
        axes[a], axes[b] = b, a
        return self._run(layout.transpose, axes=tuple(axes))

    @property
    def mT(self) -> T:
        """A view with the last two axes exchanged."""
        return self.swapaxes(-1, -2)

    @refusing_dim
    def squeeze(self, axis: Ints | None = None) -> T:
        """A view without axes of length 1.

        Args:
            axis: one or several to drop; a longer one raises, as in NumPy. None means all of length
                1.
        """
        axes = [a for a in resolve_axes(axis, self.ndim) if axis is not None or self.shape[a] == 1]
        if any(self.shape[each] != 1 for each in axes):
            raise ShapeError(f"squeeze: axis {axis} of shape {self.shape} is not one element long")
        shape = tuple(extent for at, extent in enumerate(self.shape) if at not in axes)
        return self._run(layout.reshape, shape=shape)

    def expand_dims(self, axis: Ints) -> T:
        """A view with new axes of length 1, as PyTorch's `unsqueeze` gives.

        Args:
            axis: the position of each new axis in the result.

        Example:
            >>> cw.tensor([1, 2]).expand_dims(-1).tolist()
            [[1], [2]]
        """
        ndim, extents = self.ndim + len(integers(axis, "axis")), iter(self.shape)
        axes = resolve_axes(axis, ndim)
        return self.reshape([1 if at in axes else next(extents) for at in range(ndim)])

    def broadcast_to(self, shape: Ints) -> T:
        """A view that repeats elements without copying them.

        Args:
            shape: the result's. It may add leading axes, and lengthen those of length 1. No length
                may be -1.
        """
        return self._run(broadcast_to, shape=integers(shape, "shape", least=0))

    @refusing_dim
    def flip(self, axis: Ints | None = None) -> T:
        """A view with the elements in reverse order.

        Args:
            axis: one axis or several to reverse. None means all.
        """
        axes = resolve_axes(axis, self.ndim)
        return self[tuple(slice(None, None, -1 if at in axes else 1) for at in range(self.ndim))]

    @property
    def real(self) -> T:
        """A view of the real parts. A real tensor gives its own values."""
        return self._run(basic.real)

    @property
    def imag(self) -> T:
        """A view of the imaginary parts. A real tensor gives zeros."""
        return self._run(basic.imag)

    # Reductions.

    def _reduced(self, function: Function, axis: Ints | None, keepdims: bool, **options: Any) -> T:
        """Runs a reduction of nodes, after checking the arguments that all of them take."""
        if keepdims not in (False, True):  # NumPy's second positional argument is dtype
            raise ArgumentTypeError(f"keepdims is True or False; got {keepdims!r}; use astype()")
        axes = tuple(range(self.ndim) if axis is None else sorted(resolve_axes(axis, self.ndim)))
        return self._run(function, axes=axes, keepdims=bool(keepdims), **options)

    @refusing_dtype_and_out
    def sum(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """The sum of the elements. Integers and bools add up as int64.

        Args:
            axis: one axis or several to reduce. None means all.
            keepdims: whether the reduced axes stay, with length 1.

        Example:
            >>> cw.tensor([[1, 2], [3, 4]]).sum(axis=0).tolist()
            [4, 6]
        """
        return self._reduced(reduction.sum, axis, keepdims)

    @refusing_dtype_and_out
    def prod(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """The product of the elements. Integers and bools multiply as int64.

        Args:
            axis: one axis or several to reduce. None means all.
            keepdims: whether the reduced axes stay, with length 1.
        """
        return self._reduced(prod.prod, axis, keepdims)

    @refusing_dtype_and_out
    def mean(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """The mean of the elements. Integers and bools give float32.

        Args:
            axis: one axis or several to reduce. None means all.
            keepdims: whether the reduced axes stay, with length 1.

        Example:
            >>> cw.tensor([[1, 2], [3, 4]]).mean(axis=1, keepdims=True).tolist()
            [[1.5], [3.5]]
        """
        return self._reduced(statistics.mean, axis, keepdims)

    @refusing_dtype_and_out
    def var(self, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False) -> T:
        """The variance: `sum(abs(x - mean) ** 2) / (count - ddof)`.

        Args:
            axis: one axis or several to reduce. None means all.
            ddof: the divisor is the number of elements less this. PyTorch's default is 1.
            keepdims: whether the reduced axes stay, with length 1.

        Example:
            >>> cw.tensor([1, 3]).var(ddof=1).tolist()
            2.0
        """
        return self._reduced(statistics.var, axis, keepdims, ddof=number(ddof, "ddof"))

    @refusing_dtype_and_out
    def std(self, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False) -> T:
        """The standard deviation: the square root of `var`.

        Args:
            axis: one axis or several to reduce. None means all.
            ddof: the divisor is the number of elements less this. PyTorch's default is 1.
            keepdims: whether the reduced axes stay, with length 1.

        Example:
            >>> cw.tensor([1, 3]).std().tolist()
            1.0
        """
        return self._reduced(statistics.std, axis, keepdims, ddof=number(ddof, "ddof"))

    @refusing_dtype_and_out
    def max(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """The largest element, or NaN if there is one. Equal values share the gradient.

        Args:
            axis: one axis or several to reduce. None means all.
            keepdims: whether the reduced axes stay, with length 1.

        Example:
            >>> cw.tensor([[1, 2], [3, 4]]).max(axis=1).tolist()
            [2, 4]
        """
        _refuse_other_tensor("max", axis)
        return self._reduced(reduction.max, axis, keepdims)

    @refusing_dtype_and_out
    def min(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """The smallest element, or NaN if there is one. Equal values share the gradient.

        Args:
            axis: one axis or several to reduce. None means all.
            keepdims: whether the reduced axes stay, with length 1.
        """
        _refuse_other_tensor("min", axis)
        return self._reduced(reduction.min, axis, keepdims)

    @refusing_dim
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> T:
        """The position of the first largest element, or of the first NaN, as int64.

        Args:
            axis: the axis to search. None gives a position in the flattened tensor.
            keepdims: whether the reduced axes stay, with length 1.

        Example:
            >>> cw.tensor([[1, 5], [7, 7]]).argmax(axis=1).tolist()
            [1, 0]
        """
        return self._reduced(reduction.argmax, axis, keepdims)

    @refusing_dim
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> T:
        """The position of the first smallest element, or of the first NaN, as int64.

        Args:
            axis: the axis to search. None gives a position in the flattened tensor.
            keepdims: whether the reduced axes stay, with length 1.
        """
        return self._reduced(reduction.argmin, axis, keepdims)

    @refusing_dtype_and_out
    def any(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """Whether some element is not 0. It is false if there are no elements.

        Args:
            axis: one axis or several to reduce. None means all.
            keepdims: whether the reduced axes stay, with length 1.
        """
        return self._reduced(reduction.any, axis, keepdims)

    @refusing_dtype_and_out
    def all(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """Whether no element is 0. It is true if there are no elements.

        Args:
            axis: one axis or several to reduce. None means all.
            keepdims: whether the reduced axes stay, with length 1.
        """
        return self._reduced(reduction.all, axis, keepdims)

    @refusing_dim
    def logsumexp(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """`log(sum(exp(x)))`, computed so that large values do not overflow.

        Args:
            axis: one axis or several to reduce. None means all.
            keepdims: whether the reduced axes stay, with length 1.

        Example:
            >>> cw.tensor([1000.0, -np.inf]).logsumexp().tolist()
            1000.0
        """
        return self._reduced(statistics.logsumexp, axis, keepdims)

    @refusing_dim
    def cumsum(self, axis: int | None = None) -> T:
        """The running sums along an axis. Integers and bools add up as int64.

        Args:
            axis: None means along the flattened tensor.

        Example:
            >>> cw.tensor([1, 2, 3]).cumsum().tolist()
            [1, 3, 6]
        """
        if axis is not None:
            axis = resolve_axis(axis, self.ndim)
        return self._run(reduction.cumsum, axis=axis)
