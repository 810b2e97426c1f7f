"""Functions of each element, with NumPy's names. They also work on a kernel's symbols."""

import math
from collections.abc import Callable
from typing import Any

from cudnnwrap.core.arguments import integer
from cudnnwrap.core.errors import ArgumentTypeError
from cudnnwrap.core.expr.operand import Operand
from cudnnwrap.core.expr.table import TABLE, Elementwise
from cudnnwrap.tensor.tensor import Tensor, as_tensor, elementwise, session_of


def _function_of(row: Elementwise) -> Callable[..., Tensor]:
    def function(*operands: Any) -> Tensor:
        if len(operands) != arity:
            raise ArgumentTypeError(f"{row.name} takes {arity} operand(s); got {len(operands)}")
        return elementwise(row.name, *operands)

    arity = row.arity
    function.__name__ = function.__qualname__ = row.name
    function.__doc__ = f"`{row.name}` of each element. Operands broadcast."
    return function


FROM_TABLE = {name: _function_of(row) for name, row in TABLE.items() if not name.startswith("_")}
where, rint = FROM_TABLE["where"], FROM_TABLE["rint"]


def _operand(x: Any) -> Any:
    return x if isinstance(x, Operand) else as_tensor(x, session_of([]))


def square(x: Any) -> Any:
    return _operand(x) ** 2


def reciprocal(x: Any) -> Tensor:
    return elementwise("divide", 1, x)


def rsqrt(x: Any) -> Tensor:
    return reciprocal(elementwise("sqrt", x))


def round(x: Any, decimals: int = 0) -> Any:
    """Halves go to the even neighbour."""
    x, scale = _operand(x), 10.0 ** integer(decimals, "decimals")
    if not decimals or (decimals > 0 and not x.dtype.is_float):
        return rint(x)
    return (
        rint(x.astype(x.dtype.widened if x.dtype.is_float else "float64") * scale) / scale
    ).astype(x.dtype)


def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """A value on a limit keeps its gradient."""
    x, low, high = _operand(x), min if a_min is None else a_min, max if a_max is None else a_max
    x = x if low is None else where((x < low) | isnan(low), low, x)
    return x if high is None else where((x > high) | isnan(high), high, x)


def isnan(x: Any) -> Any:
    return x != x if isinstance(x, (int, float)) else elementwise("not_equal", x, x)


def isinf(x: Any) -> Any:
    if (x := _operand(x)).dtype.is_complex:
        return isinf(x.real) | isinf(x.imag)
    return elementwise("equal", abs(x * 1.0), math.inf)


def isfinite(x: Any) -> Any:
    return ~(isinf(x := _operand(x)) | isnan(x))


def logical_not(x: Any) -> Tensor:
    return elementwise("equal", x, 0)


def logical_and(x: Any, y: Any) -> Any:
    return ~(logical_not(x) | logical_not(y))


def logical_or(x: Any, y: Any) -> Any:
    return ~(logical_not(x) & logical_not(y))


def logical_xor(x: Any, y: Any) -> Any:
    return logical_not(x) ^ logical_not(y)
