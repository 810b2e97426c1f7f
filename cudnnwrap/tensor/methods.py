"""The methods that a tensor shares with NumPy's arrays."""

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from cudnnwrap.base.arguments import Ints, integers, number
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.errors import ArgumentTypeError, ShapeError
from cudnnwrap.graph.composed import basic, indexing, statistics
from cudnnwrap.graph.ops import layout
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.tensor.impl import Function, TensorImpl
from cudnnwrap.tensor.indexing import resolve_axes, resolve_axis, resolve_key

T = TypeVar("T")
P = ParamSpec("P")


def _for_numpy(method: Callable[P, T]) -> Callable[P, T]:
    """`np.sum(tensor)` and its kin call the method of their name, and add `dtype` and `out`."""

    @functools.wraps(method)
    def reduction(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, remedy in (("dtype", "call astype() first"), ("out", "use its result")):
            if kwargs.pop(name, None) is not None:
                raise ArgumentTypeError(f"{method.__name__} of a tensor takes no {name}; {remedy}")
        return method(*args, **kwargs)

    return reduction


class ArrayMethods(TensorImpl, Generic[T]):
    """Each gives a T, which is Tensor."""

    __slots__ = ()

    def _run(self, function: Function, *operands: Any, **options: Any) -> T:
        """A function of nodes, on this tensor and further operands."""
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        """A tuple, in N, C, H, W order however the elements lie in memory."""
        return self._descriptor.shape

    @property
    def ndim(self) -> int:
        """The length of `shape`; 0 for a single number."""
        return self._descriptor.ndim

    @property
    def size(self) -> int:
        """The number of elements, as in NumPy. PyTorch's `size()` is `shape`."""
        return self._descriptor.size

    # Views, which share the memory.

    def __getitem__(self, key: Any) -> T:
        """Integers and slices give a view. Integer arrays and masks give a copy."""
        resolved, indices = resolve_key(key, self.shape)
        return self._run(indexing.get, *indices, key=resolved)

    def reshape(self, *shape: Ints) -> T:
        """In row-major order; one extent may be -1. It copies only where no view can do it."""
        return self._run(
            layout.reshape, shape=integers(shape[0] if len(shape) == 1 else shape, "shape")
        )

    def ravel(self) -> T:
        """One axis, in row-major order. It copies only where no view can do it."""
        return self.reshape(self.size)

    flatten = ravel

    def transpose(self, *axes: Ints | None) -> T:
        """Permutes all axes, as NumPy does; by default, reverses them."""
        given = axes[0] if len(axes) == 1 else axes or None
        return self._run(
            layout.transpose, axes=None if given is None else resolve_axes(given, self.ndim)
        )

    def swapaxes(self, axis1: int, axis2: int) -> T:
        """A view with two axes exchanged, as PyTorch's `transpose` gives."""
        a, b = resolve_axis(axis1, self.ndim), resolve_axis(axis2, self.ndim)
        return self.transpose([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def mT(self) -> T:
        """A view with the last two axes exchanged."""
        return self.swapaxes(-1, -2)

    def squeeze(self, axis: Ints | None = None) -> T:
        """Drops axes of length 1, by default all. Naming a longer one raises, as in NumPy."""
        axes = [a for a in resolve_axes(axis, self.ndim) if axis is not None or self.shape[a] == 1]
        if any(self.shape[each] != 1 for each in axes):
            raise ShapeError(f"squeeze: axis {axis} of shape {self.shape} is not one element long")
        return self.reshape([extent for at, extent in enumerate(self.shape) if at not in axes])

    def expand_dims(self, axis: Ints) -> T:
        """Adds axes of length 1, at these positions of the result."""
        ndim, extents = self.ndim + len(integers(axis, "axis")), iter(self.shape)
        axes = resolve_axes(axis, ndim)
        return self.reshape([1 if at in axes else next(extents) for at in range(ndim)])

    def broadcast_to(self, shape: Ints) -> T:
        """A view that repeats elements without copying them. No extent may be -1."""
        return self._run(broadcast_to, shape=integers(shape, "shape", least=0))

    def flip(self, axis: Ints | None = None) -> T:
        """A view in reverse order along `axis`, by default along all."""
        axes = resolve_axes(axis, self.ndim)
        return self[tuple(slice(None, None, -1 if at in axes else 1) for at in range(self.ndim))]

    @property
    def real(self) -> T:
        """A view of the real parts. A real tensor gives its own values."""
        return self._run(basic.complex_part, imaginary=False)

    @property
    def imag(self) -> T:
        """A view of the imaginary parts. A real tensor gives zeros."""
        return self._run(basic.complex_part, imaginary=True)

    # Reductions.

    def _reduced(self, kind: Function, axis: Ints | None, keepdims: bool, **more: Any) -> T:
        if keepdims not in (False, True):  # NumPy has dtype in its place
            raise ArgumentTypeError(f"keepdims is True or False; got {keepdims!r}; use astype()")
        axes = tuple(range(self.ndim) if axis is None else sorted(resolve_axes(axis, self.ndim)))
        return self._run(
            statistics.reduction, kind=kind, axes=axes, keepdims=bool(keepdims), **more
        )

    @_for_numpy
    def sum(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """Integers and truth values add up as int64."""
        return self._reduced(statistics.total, axis, keepdims)

    @_for_numpy
    def prod(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """Integers and truth values multiply as int64."""
        return self._reduced(statistics.product, axis, keepdims)

    @_for_numpy
    def mean(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """Integers and truth values give float32."""
        return self._reduced(statistics.mean, axis, keepdims)

    @_for_numpy
    def var(self, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False) -> T:
        """Divides by the count less `ddof`. PyTorch's default is `ddof=1`."""
        return self._reduced(
            statistics.variance, axis, keepdims, ddof=number(ddof, "ddof"), root=False
        )

    @_for_numpy
    def std(self, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False) -> T:
        """The root of `var`. PyTorch's default is `ddof=1`."""
        return self._reduced(
            statistics.variance, axis, keepdims, ddof=number(ddof, "ddof"), root=True
        )

    @_for_numpy
    def max(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """Equal values share the gradient."""
        return self._reduced(statistics.largest, axis, keepdims)

    @_for_numpy
    def min(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """Equal values share the gradient."""
        return self._reduced(statistics.smallest, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> T:
        """The position of the first largest value, or of the first NaN."""
        return self._reduced(statistics.position_of, axis, keepdims, extreme=statistics.largest)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> T:
        """The position of the first smallest value, or of the first NaN."""
        return self._reduced(statistics.position_of, axis, keepdims, extreme=statistics.smallest)

    @_for_numpy
    def any(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """Whether some element is not 0; false of none."""
        return self._reduced(statistics.any_true, axis, keepdims)

    @_for_numpy
    def all(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """Whether no element is 0; true of none."""
        return self._reduced(statistics.all_true, axis, keepdims)

    def logsumexp(self, axis: Ints | None = None, keepdims: bool = False) -> T:
        """`log(sum(exp(x)))`, computed so that large values do not overflow."""
        return self._reduced(statistics.logsumexp, axis, keepdims)

    def cumsum(self, axis: int | None = None) -> T:
        """By default of the flattened tensor. Integers and truth values add up as int64."""
        return self._run(
            statistics.cumsum, axis=None if axis is None else resolve_axis(axis, self.ndim)
        )
