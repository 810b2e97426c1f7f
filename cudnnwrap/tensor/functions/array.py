"""Functions with NumPy's names and arguments."""

from typing import Any

from cudnnwrap.core.arguments import Ints, integers
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import StateError
from cudnnwrap.core.expr.promotion import plain
from cudnnwrap.tensor import methods
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.session import Storage, current_session
from cudnnwrap.tensor.tensor import Tensor, as_tensor, elementwise, filled, run
from cudnnwrap.tensor.value import Stored


def tensor(data: Any, dtype: Any = None) -> Tensor:
    """A copy of `data` on the current handler. Python's floats become float32."""
    wanted, session = None if dtype is None else DataType.of(dtype), current_session()
    if isinstance(data, Tensor) and data.session is session:
        return data.detach().astype(wanted or data.dtype)
    return as_tensor(data.numpy() if isinstance(data, Tensor) else data, session, wanted)


def from_dlpack(array: Any) -> Tensor:
    """Another library's array as a tensor on the current handler, whose device it must be on.

    The two share their memory, so a write by the other library changes the tensor.
    """
    if modes.recording is not None:
        raise StateError("from_dlpack cannot be called while jit records; pass its result in")
    session = current_session()
    buffer = session.handler.borrow(array)
    return Tensor.make(session, buffer.descriptor, Stored(Storage(buffer)))


def full(shape: Ints, fill_value: float, dtype: Any = DataType.FLOAT32) -> Tensor:
    extents = integers(shape, "shape", least=0)
    return filled(current_session(), extents, plain(fill_value), DataType.of(dtype))


def zeros(shape: Ints, dtype: Any = DataType.FLOAT32) -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: Ints, dtype: Any = DataType.FLOAT32) -> Tensor:
    return full(shape, 1, dtype)


def matmul(a: Any, b: Any) -> Tensor:
    return run(methods.matmul, a, b, autocast=modes.autocast)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    return elementwise("where", condition, x, y)


def maximum(x: Any, y: Any) -> Tensor:
    return elementwise("maximum", x, y)


def minimum(x: Any, y: Any) -> Tensor:
    return elementwise("minimum", x, y)


def equal(x: Any, y: Any) -> Tensor:
    return elementwise("equal", x, y)


def _unary(name: str) -> Any:
    def function(x: Any) -> Tensor:
        return elementwise(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}` of each element."
    return function


exp, log, sqrt, sin, cos = map(_unary, ("exp", "log", "sqrt", "sin", "cos"))
tanh, sigmoid = map(_unary, ("tanh", "sigmoid"))
