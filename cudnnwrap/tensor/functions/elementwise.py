"""Functions of each element, with NumPy's names. They also work on a kernel's symbols."""

import math
from collections.abc import Callable
from typing import Any

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.ir.expr.operand import Operand
from cudnnwrap.ir.expr.table import TABLE, ElementwiseRow, Typing
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, elementwise

_TYPES = {
    Typing.ANY: "It takes truth values too.",
    Typing.NUMBER: "It takes numbers, not truth values alone.",
    Typing.FLOAT: "Integers give float32.",
    Typing.BITS: "It takes no floats.",
    Typing.ROUNDING: "The dtype stays as it is.",
    Typing.PART: "The result is real.",
    Typing.COMPARISON: "The result is bool.",
    Typing.SELECTION: "The second operand where the first is true, and the third elsewhere.",
}


def _described(row: ElementwiseRow) -> str:
    notes = ["Of each element." + " Operands broadcast." * (row.arity > 1), _TYPES[row.typing]]
    return " ".join(notes + ["No derivative flows through it."] * (row.derivative is None))


def _function_of(row: ElementwiseRow) -> Callable[..., Tensor]:
    def function(*operands: Any) -> Tensor:
        if len(operands) != arity:
            raise ArgumentTypeError(f"{row.name} takes {arity} operand(s); got {len(operands)}")
        return elementwise(row.name, *operands)

    arity = row.arity
    function.__name__ = function.__qualname__ = row.name
    function.__doc__ = _described(row)
    return function


FROM_TABLE = {name: _function_of(row) for name, row in TABLE.items() if not name.startswith("_")}
where, rint = FROM_TABLE["where"], FROM_TABLE["rint"]


def _operand(x: Any) -> Any:
    return x if isinstance(x, Operand) else as_tensor(x, context_of([]))


def square(x: Any) -> Any:
    """`x ** 2`. Integers stay integers."""
    return _operand(x) ** 2


def reciprocal(x: Any) -> Tensor:
    """`1 / x`. Integers give float32, unlike NumPy's."""
    return elementwise("divide", 1, x)


def rsqrt(x: Any) -> Tensor:
    """`1 / sqrt(x)`, which is infinite at 0."""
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
    """A bool for each element. A complex number is NaN if either part is."""
    return x != x if isinstance(x, (int, float)) else elementwise("not_equal", x, x)


def isinf(x: Any) -> Any:
    """True for either infinity, in either part of a complex number."""
    if (x := _operand(x)).dtype.is_complex:
        return isinf(x.real) | isinf(x.imag)
    return elementwise("equal", abs(x * 1.0), math.inf)


def isfinite(x: Any) -> Any:
    """True where an element is neither infinite nor NaN."""
    return ~(isinf(x := _operand(x)) | isnan(x))


def logical_not(x: Any) -> Tensor:
    """True where `x` is 0, whatever its dtype. For the bits of integers, use `~`."""
    return elementwise("equal", x, 0)


def logical_and(x: Any, y: Any) -> Any:
    """True where neither is 0, whatever their dtypes. Operands broadcast."""
    return ~(logical_not(x) | logical_not(y))


def logical_or(x: Any, y: Any) -> Any:
    """True where either is not 0, whatever their dtypes. Operands broadcast."""
    return ~(logical_not(x) & logical_not(y))


def logical_xor(x: Any, y: Any) -> Any:
    """True where just one is 0, whatever their dtypes. Operands broadcast."""
    return logical_not(x) ^ logical_not(y)
