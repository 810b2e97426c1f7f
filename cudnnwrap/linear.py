"""LinearContext: dense layers on one reused cuBLAS handle, from NumPy arrays to NumPy arrays."""

import functools
import math
import threading
import weakref
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cudnnwrap.base.descriptors import Array, Shape, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from cudnnwrap.base.forking import refuse_if_held_at_fork
from cudnnwrap.handler import Handler, current_handler
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.tensor.modes import no_grad

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MAX_COPIED_BYTES = 1 << 17
"""Up to this many bytes, copying an array costs less than borrowing it."""


@functools.lru_cache(maxsize=64)  # reading `dtype.name` is slow
def _cublas_type(dtype: np.dtype[Any]) -> DataType | None:
    """Return the matching floating-point type, or None if NumPy must do the product."""
    return next((x for x in DataType if x.is_float and x.value == dtype.name), None)


class Resident:
    """A copy of an array that stays on the device, from `LinearContext.upload`.

    Attributes:
        shape: that of the array.
        dtype: its NumPy dtype.
    """

    def __init__(self, context: "LinearContext", array: Array) -> None:
        self._context, self.shape, self.dtype = context, array.shape, array.dtype
        self._copies: dict[DataType | None, Buffer] = {}
        """By type: its own, and each wider one that has been asked for."""
        self._host: Array | None = None
        """The values, if cuBLAS does not have their type."""
        if dtype := _cublas_type(array.dtype):
            self._copies[dtype] = context._copy(array, dtype)
        else:
            self._host = array.copy()

    def numpy(self) -> Array:
        """Return the values as a NumPy array. It raises once its context is closed."""
        self._context._check_open()
        if self._host is not None:
            return self._host
        return self._copies[_cublas_type(self.dtype)].read(
            dense(self.shape, DataType.of(self.dtype))
        )


class LinearContext:
    """Computes `x @ w.T + bias` from NumPy arrays to NumPy arrays, on one reused cuBLAS handle.

    Many threads may share a context. Leaving a `with` block closes it.

    Args:
        handler: where it computes, which is also an attribute. With None it makes its own, on the
            current handler's device, and closes that with itself.

    Example:
        >>> with cw.LinearContext() as context:
        ...     w = context.upload([[1.0, 0.0], [1.0, 1.0]])
        ...     context.linear([[2.0, 3.0]], w, bias=[0.0, 10.0]).tolist()
        [[2.0, 15.0]]
    """

    def __init__(self, handler: Handler | None = None) -> None:
        if not isinstance(handler, Handler | None):
            raise ArgumentTypeError(f"LinearContext takes a Handler or None; got {handler!r}")
        self._owns_handler = handler is None
        self.handler = handler or Handler(current_handler().device)
        self._residents = weakref.WeakSet[Resident]()
        self._lock, self._closed = threading.RLock(), False
        refuse_if_held_at_fork(self, "_lock")

    def upload(self, w: "ArrayLike") -> Resident:
        """Copy an array to the device once, and return the copy to pass as `w` or `bias`.

        Args:
            w: the values. Later changes to them do not reach the copy.
        """
        with self._lock:
            self._check_open()
            resident = Resident(self, _numeric_array(w, "w"))
            self._residents.add(resident)
            return resident

    def linear(
        self,
        x: "ArrayLike | Resident",
        w: "ArrayLike | Resident",
        bias: "ArrayLike | Resident | None" = None,
    ) -> Array:
        """Return `x @ w.T + bias`, of shape (..., out) and in NumPy's result type.

        Each operand is an array, which is read at every call, or a result of `upload`. NumPy itself
        computes integer and complex products.

        Args:
            x: the inputs, of shape (..., in).
            w: the weights, of shape (out, in).
            bias: of shape (out,), or None.
        """
        given = {"x": x, "w": w} if bias is None else {"x": x, "w": w, "bias": bias}
        operands = [
            a if isinstance(a, Resident) else _numeric_array(a, name) for name, a in given.items()
        ]
        shape = _result_shape(*(operand.shape for operand in operands))
        try:
            result_type = np.result_type(*(operand.dtype for operand in operands))
        except TypeError as error:
            raise ArgumentTypeError(f"linear: {error}") from None
        with self._lock:
            self._check_open()
            if any(isinstance(a, Resident) and a._context is not self for a in operands):
                raise ArgumentError("linear: this resident copy belongs to another LinearContext")
            dtype = _cublas_type(result_type)
            if dtype and all(math.prod(a.shape) for a in operands):
                return self._multiply(operands, dtype).reshape(shape)
            arrays = [a.numpy() if isinstance(a, Resident) else a for a in operands]
        result = arrays[0].astype(result_type) @ arrays[1].T
        if bias is not None:
            result = result + arrays[2]
        return np.asarray(result, result_type)

    def _multiply(self, operands: list[Array | Resident], dtype: DataType) -> Array:
        handler, (outputs, inputs) = self.handler, operands[1].shape
        rows = dense((math.prod(operands[0].shape[:-1]), inputs), dtype)
        bias = dense((outputs,), dtype) if len(operands) == 3 else None
        product = handler.cublas.matmul(rows, dense((outputs, inputs), dtype).transpose(), bias)
        result, workspace = map(handler.allocate, (product.output.nbytes, product.workspace_size))
        product(*(self._buffer(a, dtype) for a in operands), result, workspace=workspace)
        return result.read(product.output)

    def _buffer(self, operand: Array | Resident, dtype: DataType) -> Buffer:
        """Return a row-major buffer of the operand in `dtype`, copying only where that pays."""
        if isinstance(operand, Resident):
            if dtype not in operand._copies:
                operand._copies[dtype] = self._copy(operand.numpy(), dtype)
            return operand._copies[dtype]
        if self.handler.info.asynchronous or operand.nbytes <= _MAX_COPIED_BYTES:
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
                resident._copies.clear()
                resident._host = None
            if self._owns_handler:
                self.handler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _numeric_array(value: Any, name: str) -> Array:
    with no_grad():  # the result is an array, so no gradient is expected
        array = np.asarray(value)
    if array.dtype.kind not in "biufc" and not _cublas_type(array.dtype):
        raise ArgumentTypeError(f"{name} must be an array of numbers; got {array.dtype}")
    return array


def _result_shape(x: Shape, w: Shape, bias: Shape | None = None) -> Shape:
    if len(w) != 2 or x[-1:] != w[1:]:
        raise ShapeError(f"linear: x of shape {x} does not fit w of shape {w}, which is (out, in)")
    if bias not in (None, w[:1]):
        raise ShapeError(f"linear: the bias must have shape {w[:1]}; got {bias}")
    return (*x[:-1], w[0])
