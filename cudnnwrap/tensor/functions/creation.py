"""New tensors, on the current handler. Python's floats become float32."""

import math
from typing import Any

import numpy as np

from cudnnwrap.base.arguments import Ints, integer, integers, number
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, StateError
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.elementwise import positions
from cudnnwrap.handler import Handler, current_handler
from cudnnwrap.ir.expr.operand import apply, where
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
)


def tensor(data: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A copy of `data`, with no history. An array keeps its type."""
    wanted, context = None if dtype is None else DataType.of(dtype), current_context()
    if isinstance(data, Tensor) and data._context is context:
        result = data.detach().astype(wanted or data.dtype)
    else:
        result = as_tensor(data.numpy() if isinstance(data, Tensor) else data, context, wanted)
    result.name = name
    return result


def from_dlpack(array: Any) -> Tensor:
    """Another library's array, which must be on the current handler's device.

    The two share their memory, so a write by the other library changes the tensor.
    """
    if modes.tracer is not None:
        raise StateError("from_dlpack cannot be called while jit records; pass its result in")
    context = current_context()
    buffer = context.handler.borrow(array)
    return Tensor._make(context, buffer.descriptor, Stored(Storage(buffer)))


def full(shape: Ints, fill_value: complex, dtype: Any = None) -> Tensor:
    """The dtype is by default that of `fill_value`, where a Python float is float32."""
    value, extents = plain(fill_value), integers(shape, "shape", least=0)
    return filled(current_context(), extents, value, DataType.of(dtype or host_array(value).dtype))


def zeros(shape: Ints, dtype: Any = DataType.FLOAT32) -> Tensor:
    """float32 by default, where NumPy's are float64."""
    return full(shape, 0, dtype)


def ones(shape: Ints, dtype: Any = DataType.FLOAT32) -> Tensor:
    """float32 by default, where NumPy's are float64."""
    return full(shape, 1, dtype)


def full_like(a: Any, fill_value: complex, dtype: Any = None) -> Tensor:
    """With the shape, the handler and by default the dtype of `a`, a tensor or an array."""
    model = a if isinstance(a, Tensor) else host_array(a)
    return filled(
        context_of([a]), model.shape, plain(fill_value), DataType.of(dtype or model.dtype)
    )


def zeros_like(a: Any, dtype: Any = None) -> Tensor:
    """With the shape, the handler and by default the dtype of `a`, a tensor or an array."""
    return full_like(a, 0, dtype)


def ones_like(a: Any, dtype: Any = None) -> Tensor:
    """With the shape, the handler and by default the dtype of `a`, a tensor or an array."""
    return full_like(a, 1, dtype)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    handler: Handler | None = None,
) -> Tensor:
    """From `start` to below `stop`; int64 if all three are integers."""
    start, stop = (0, start) if stop is None else (start, stop)
    whole = all(isinstance(x, (int, np.integer)) for x in (start, stop, step))
    if (
        not all(math.isfinite(number(x, "arange's limits")) for x in (start, stop, step))
        or not step
    ):
        raise ArgumentError(f"arange cannot go from {start} to {stop} in steps of {step}")
    count = max(int(-((start - stop) // step)) if whole else math.ceil((stop - start) / step), 0)
    exact, context = (
        DataType.INT64 if whole else DataType.FLOAT64,
        context_for(handler or current_handler()),
    )
    numbers = [as_scalar(plain(x), context, exact) for x in (start, step)]
    return run(
        _steps, *numbers, count=count, dtype=DataType.of(dtype or (exact if whole else "float32"))
    )


def linspace(
    start: float, stop: float, num: int = 50, endpoint: bool = True, dtype: Any = DataType.FLOAT32
) -> Tensor:
    """`num` evenly spaced values between two numbers. An integer dtype rounds them down."""
    start, stop, num = number(start, "start"), number(stop, "stop"), integer(num, "num", least=0)
    ends = [start, (stop - start) / max(num - endpoint, 1), *[stop] * (endpoint and num > 1)]
    numbers = [as_scalar(x, current_context(), DataType.FLOAT64) for x in ends]
    if (dtype := DataType.of(dtype)).is_inexact:
        return run(_steps, *numbers, count=num, dtype=dtype)
    exact = run(_steps, *numbers, count=num, dtype=DataType.FLOAT64)
    return exact._apply("floor", exact).astype(dtype)


def _steps(start: Node, step: Node, *last: Node, count: int, dtype: DataType) -> Any:
    numbers = positions((count,), [0], start.dtype)
    values = start + numbers * step
    return (where(numbers < count - 1, values, *last) if last else values).astype(dtype)


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = DataType.FLOAT32) -> Tensor:
    """Ones on the diagonal, or `k` places above it."""
    shape = integers((N, N if M is None else M), "the shape", least=0)
    return run(_diagonal, shape=shape, k=integer(k, "k"), dtype=DataType.of(dtype))


def _diagonal(*, shape: Shape, k: int, dtype: DataType) -> Any:
    rows, columns = (positions(shape, [axis], DataType.INT64) for axis in (0, 1))
    return apply("equal", rows + k, columns).astype(dtype)
