"""New tensors, on the current handler. Python's floats become float32."""

from __future__ import annotations

import math
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from cudnnwrap.base.arguments import Ints, integer, integers, number
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, StateError
from cudnnwrap.graph.composed import creation as composed
from cudnnwrap.handler import Handler, current_handler
from cudnnwrap.ir.expr.promotion import plain
from cudnnwrap.tensor.context import Storage, context_for, current_context
from cudnnwrap.tensor.impl import Stored
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import (
    Tensor,
    as_scalar,
    as_tensor,
    context_of,
    filled,
    host_array,
    run,
    shared_view,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


def tensor(
    data: ArrayLike, dtype: DataType | DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Makes a tensor on the current handler, with a copy of the values and no history.

    Args:
        data: a number, nested lists, a NumPy array or a tensor.
        dtype: the type of the elements. By default an array or a tensor keeps its own, Python's
            floats become float32 and its integers int64.
        name: a label, which `repr` and messages show.

    Example:
        >>> cw.tensor([[1, 2], [3, 4]], "float32")
        Tensor([[1., 2.],
                [3., 4.]], float32, cpu)
    """
    wanted = None if dtype is None else DataType.of(dtype)
    context = current_context()
    if isinstance(data, Tensor) and data._context is context:
        result = data.detach().astype(wanted or data.dtype)
    else:
        result = as_tensor(data.numpy() if isinstance(data, Tensor) else data, context, wanted)
    result.name = name
    return result


def asarray(a: ArrayLike, dtype: DataType | DTypeLike | None = None) -> Tensor:
    """Like `cw.tensor`, but a tensor keeps its handler and its history, so derivatives flow on.

    Args:
        a: a tensor, or anything that `cw.tensor` takes.
        dtype: the type of the elements. None chooses it as `cw.tensor` does.
    """
    return (
        a.astype(a.dtype if dtype is None else dtype) if isinstance(a, Tensor) else tensor(a, dtype)
    )


def from_dlpack(array: Any) -> Tensor:
    """Makes a tensor that shares its memory with another library's array, or with a buffer.

    A later write by the other library, or to the buffer, changes the tensor.

    Args:
        array: an object with `__dlpack__`, such as `buffer.view(descriptor)`, on the current
            handler's device.

    Example:
        >>> cw.from_dlpack(np.arange(3)).tolist()
        [0, 1, 2]
    """
    if modes.tracer is not None:
        raise StateError("from_dlpack cannot be called while jit records; pass its result in")
    context = current_context()
    if (shared := shared_view(array, context)) is not None:
        if array._block.watchers:
            raise ArgumentError(
                "from_dlpack was given a view of a variable's buffer, and jit could not order its "
                "reads with the variable's writes; use the variable, or cw.tensor(view) for a copy"
            )
        return shared  # on the same block, so that streams stay in order
    buffer = context.handler.borrow(array)
    return Tensor._make(context, buffer.descriptor, Stored(Storage(buffer)))


def full(
    shape: Ints, fill_value: complex | Tensor, dtype: DataType | DTypeLike | None = None
) -> Tensor:
    """A tensor whose elements all have one value.

    Args:
        shape: one length, or one for each axis.
        fill_value: that value, or a tensor that broadcasts to the shape.
        dtype: None means that of `fill_value`, where a Python float is float32.

    Example:
        >>> cw.full((1, 2), 7).tolist()
        [[7, 7]]
    """
    if isinstance(dtype, Integral):
        raise ArgumentTypeError(f"{dtype} is no data type; a shape is one argument, such as (4, 6)")
    extents = integers(shape, "shape", least=0)
    if isinstance(fill_value, Tensor):
        return asarray(fill_value, dtype).broadcast_to(extents)
    value = plain(fill_value)
    return filled(current_context(), extents, value, DataType.of(dtype or host_array(value).dtype))


def zeros(shape: Ints, dtype: DataType | DTypeLike = DataType.FLOAT32) -> Tensor:
    """A tensor of zeros.

    Args:
        shape: one length, or one for each axis.
        dtype: the type of the elements. NumPy's default is float64.

    Example:
        >>> cw.zeros(2)
        Tensor([0., 0.], float32, cpu)
    """
    return full(shape, 0, dtype)


def ones(shape: Ints, dtype: DataType | DTypeLike = DataType.FLOAT32) -> Tensor:
    """A tensor of ones.

    Args:
        shape: one length, or one for each axis.
        dtype: the type of the elements. NumPy's default is float64.
    """
    return full(shape, 1, dtype)


def empty(shape: Ints, dtype: DataType | DTypeLike = DataType.FLOAT32) -> Tensor:
    """The same as `zeros`, since a tensor is never filled in later.

    Args:
        shape: one length, or one for each axis.
        dtype: the type of the elements. NumPy's default is float64.
    """
    return zeros(shape, dtype)


def full_like(
    a: ArrayLike, fill_value: complex | Tensor, dtype: DataType | DTypeLike | None = None
) -> Tensor:
    """A tensor like `a` whose elements all have one value.

    Args:
        a: a tensor or an array. The result has its shape, and a tensor's handler.
        fill_value: that value, or a tensor that broadcasts to the shape.
        dtype: None means that of `a`.
    """
    like = a if isinstance(a, Tensor) else host_array(a)
    if isinstance(fill_value, Tensor):
        return full(like.shape, fill_value, dtype or like.dtype)
    return filled(context_of([a]), like.shape, plain(fill_value), DataType.of(dtype or like.dtype))


def zeros_like(a: ArrayLike, dtype: DataType | DTypeLike | None = None) -> Tensor:
    """A tensor like `a`, of zeros.

    Args:
        a: a tensor or an array. The result has its shape, and a tensor's handler.
        dtype: None means that of `a`.
    """
    return full_like(a, 0, dtype)


def ones_like(a: ArrayLike, dtype: DataType | DTypeLike | None = None) -> Tensor:
    """A tensor like `a`, of ones.

    Args:
        a: a tensor or an array. The result has its shape, and a tensor's handler.
        dtype: None means that of `a`.
    """
    return full_like(a, 1, dtype)


def empty_like(a: ArrayLike, dtype: DataType | DTypeLike | None = None) -> Tensor:
    """The same as `zeros_like`, since a tensor is never filled in later.

    Args:
        a: a tensor or an array. The result has its shape, and a tensor's handler.
        dtype: None means that of `a`.
    """
    return zeros_like(a, dtype)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DataType | DTypeLike | None = None,
    *,
    handler: Handler | None = None,
) -> Tensor:
    """A vector of `start`, `start + step` and so on, which ends before `stop`.

    Args:
        start: the first value. Without `stop` it is the limit, and the first value is 0.
        stop: the limit, which is left out.
        step: the distance between values. It may be negative, but not 0.
        dtype: None means int64 if all three are integers, and otherwise float32.
        handler: where to make it. None means the current handler.

    Example:
        >>> cw.arange(3).tolist(), cw.arange(1, 0, -0.5).tolist()
        ([0, 1, 2], [1.0, 0.5])
    """
    if stop is None:
        start, stop = 0, start
    given = start, stop, step
    if not all(math.isfinite(number(x, "arange's limits")) for x in given) or not step:
        raise ArgumentError(f"arange cannot go from {start} to {stop} in steps of {step}")
    if all(isinstance(x, (int, np.integer)) for x in given):
        count, computed_in, default = int(-((start - stop) // step)), DataType.INT64, DataType.INT64
    else:
        count, computed_in, default = (
            math.ceil((stop - start) / step),
            DataType.FLOAT64,
            DataType.FLOAT32,
        )
    context = context_for(handler or current_handler())
    numbers = [as_scalar(plain(x), context, computed_in) for x in (start, step)]
    return run(
        composed.evenly_spaced, *numbers, count=max(count, 0), dtype=DataType.of(dtype or default)
    )


def linspace(
    start: complex,
    stop: complex,
    num: int = 50,
    endpoint: bool = True,
    dtype: DataType | DTypeLike | None = None,
) -> Tensor:
    """A vector of evenly spaced values between two numbers.

    Args:
        start: the first value.
        stop: the last value.
        num: how many values there are.
        endpoint: if false, they end one step before `stop`.
        dtype: the type of the elements; an integer type rounds them down. None means float32, or
            complex64 if an end is complex.

    Example:
        >>> cw.linspace(0, 1, 5).tolist()
        [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    num = integer(num, "num", least=0)
    if any(isinstance(x, (complex, np.complexfloating)) for x in (start, stop)):
        wanted = DataType.of(dtype or DataType.COMPLEX64)
        if not wanted.is_complex:
            raise ArgumentError(
                f"linspace from {start} to {stop} needs a complex dtype; got {wanted}"
            )
        real = linspace(start.real, stop.real, num, endpoint, wanted.real)
        return real + linspace(start.imag, stop.imag, num, endpoint, wanted.real) * 1j
    start, stop = number(start, "start"), number(stop, "stop")
    steps = num - 1 if endpoint else num
    values = [start, (stop - start) / max(steps, 1)]
    if endpoint and num > 1:
        values.append(stop)
    numbers = [as_scalar(x, current_context(), DataType.FLOAT64) for x in values]
    wanted = DataType.of(dtype or DataType.FLOAT32)
    if wanted.is_inexact:
        return run(composed.evenly_spaced, *numbers, count=num, dtype=wanted)
    exact = run(composed.evenly_spaced, *numbers, count=num, dtype=DataType.FLOAT64)
    return exact._apply("floor", exact).astype(wanted)


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: DataType | DTypeLike = DataType.FLOAT32
) -> Tensor:
    """A matrix with ones on a diagonal, and zeros elsewhere.

    Args:
        N: the number of rows.
        M: the number of columns. None means `N`.
        k: how far above the main diagonal the ones are; negative for below.
        dtype: the type of the elements. NumPy's default is float64.

    Example:
        >>> cw.eye(2, 3, k=1).tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    shape = integers((N, N if M is None else M), "the shape", least=0)
    offset = max(-shape[0], min(integer(k, "k"), shape[1]))
    return run(composed.eye, shape=shape, offset=offset, dtype=DataType.of(dtype))
