"""LinearContext: dense layers on a lasting cuBLAS handle, from NumPy arrays to NumPy arrays."""

import functools
import math
import threading
import weakref
from typing import Any, Self

import numpy as np

from cudnnwrap.base.descriptors import Array, Shape, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from cudnnwrap.base.forking import refuse_if_held_at_fork
from cudnnwrap.handler import Handler, current_handler
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.tensor.modes import no_grad

_COPIED = 1 << 17
"""Up to this many bytes, copying an array costs less than borrowing it."""


@functools.lru_cache(maxsize=64)  # a dtype is slow to tell its name
def _on_device(dtype: np.dtype[Any]) -> DataType | None:
    return next((x for x in DataType if x.is_float and x.value == dtype.name), None)


class Resident:
    """A copy of an array that stays on the device. Make one with `LinearContext.upload`."""

    def __init__(self, context: "LinearContext", array: Array) -> None:
        self.context, self.shape, self.dtype = context, array.shape, array.dtype
        self.copies: dict[DataType | None, Buffer] = {}
        """By type: its own, and each wider one that has been asked for."""
        self.host: Array | None = None
        if dtype := _on_device(array.dtype):
            self.copies[dtype] = context._copy(array, dtype)
        else:
            self.host = array.copy()

    def numpy(self) -> Array:
        if self.host is not None:
            return self.host
        return self.copies[_on_device(self.dtype)].read(dense(self.shape, DataType.of(self.dtype)))


class LinearContext:
    """Computes `x @ w.T + bias`. One context is safe from many threads.

    With no `handler` it makes its own, on the current handler's device, and closes it again.
    """

    def __init__(self, handler: Handler | None = None) -> None:
        if not isinstance(handler, Handler | None):
            raise ArgumentTypeError(f"LinearContext takes a Handler or None; got {handler!r}")
        self._owns_handler = handler is None
        self.handler = handler or Handler(current_handler().device)
        self._residents = weakref.WeakSet[Resident]()
        self._lock, self._closed = threading.RLock(), False
        refuse_if_held_at_fork(self, "_lock")

    def upload(self, w: Any) -> Resident:
        """A copy on the device, to pass as `w` or `bias`. Later changes to `w` do not reach it."""
        with self._lock:
            self._check_open()
            self._residents.add(resident := Resident(self, _numbers(w, "w")))
            return resident

    def linear(self, x: Any, w: Any, bias: Any = None) -> Array:
        """For `w` of shape (out, in), in NumPy's result type. Plain arrays are read at each call.

        cuBLAS has no integers, so NumPy itself computes those, and complex numbers.
        """
        given = {"x": x, "w": w} if bias is None else {"x": x, "w": w, "bias": bias}
        operands = [
            a if isinstance(a, Resident) else _numbers(a, name) for name, a in given.items()
        ]
        shape = _result_shape(*(operand.shape for operand in operands))
        try:
            result_type = np.result_type(*(operand.dtype for operand in operands))
        except TypeError as error:
            raise ArgumentTypeError(f"linear: {error}") from None
        with self._lock:
            self._check_open()
            if any(isinstance(a, Resident) and a.context is not self for a in operands):
                raise ArgumentError("linear: this resident copy belongs to another LinearContext")
            if (dtype := _on_device(result_type)) and all(math.prod(a.shape) for a in operands):
                return self._multiply(operands, dtype).reshape(shape)
            x, w, *added = (a.numpy() if isinstance(a, Resident) else a for a in operands)
        return np.asarray(sum(added, x.astype(result_type) @ w.T), result_type)

    def _multiply(self, operands: list[Array | Resident], dtype: DataType) -> Array:
        handler, (outputs, inputs) = self.handler, operands[1].shape
        rows = dense((math.prod(operands[0].shape[:-1]), inputs), dtype)
        bias = dense((outputs,), dtype) if len(operands) == 3 else None
        product = handler.cublas.matmul(rows, dense((outputs, inputs), dtype).transpose(), bias)
        result, workspace = map(handler.allocate, (product.output.nbytes, product.workspace_size))
        product(*(self._buffer(a, dtype) for a in operands), result, workspace=workspace)
        return result.read(product.output)

    def _buffer(self, operand: Array | Resident, dtype: DataType) -> Buffer:
        if isinstance(operand, Resident):
            if dtype not in operand.copies:
                operand.copies[dtype] = self._copy(operand.numpy(), dtype)
            return operand.copies[dtype]
        if self.handler.info.asynchronous or operand.nbytes <= _COPIED:
            return self._copy(operand, dtype)
        return self.handler.borrow(np.require(operand, dtype.dtype, ["C", "A"]))

    def _copy(self, array: Array, dtype: DataType) -> Buffer:
        return self.handler.buffer(array, dense(array.shape, dtype))

    def _check_open(self) -> None:
        if self._closed:
            raise StateError("this LinearContext is closed")

    def close(self) -> None:
        """Free the resident copies, and the handler if it is this context's own."""
        with self._lock:
            self._closed = True
            for resident in self._residents:
                resident.copies.clear()
                resident.host = None
            if self._owns_handler:
                self.handler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _numbers(value: Any, name: str) -> Array:
    with no_grad():  # the result is an array, so no gradient is expected
        array = np.asarray(value)
    if array.dtype.kind not in "biufc" and not _on_device(array.dtype):
        raise ArgumentTypeError(f"{name} must be an array of numbers; got {array.dtype}")
    return array


def _result_shape(x: Shape, w: Shape, bias: Shape | None = None) -> Shape:
    if len(w) != 2 or x[-1:] != w[1:]:
        raise ShapeError(f"linear: x of shape {x} does not fit w of shape {w}, which is (out, in)")
    if bias not in (None, w[:1]):
        raise ShapeError(f"linear: the bias must have shape {w[:1]}; got {bias}")
    return (*x[:-1], w[0])
