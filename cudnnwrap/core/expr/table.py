"""The elementwise table: one row gives an op's NumPy function, C expression and derivative."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudnnwrap.core.descriptors import Array
from cudnnwrap.core.expr import philox
from cudnnwrap.core.expr.operand import apply, where


class Typing(enum.Enum):
    """What an op does with the common type of its operands."""

    ANY = enum.auto()
    NUMBER = enum.auto()
    """Refuses bool."""
    FLOAT = enum.auto()
    """Takes integers as float32."""
    BITS = enum.auto()
    """Refuses floats."""
    COMPARISON = enum.auto()
    SELECTION = enum.auto()
    """The first operand is a condition."""


@dataclass(frozen=True, eq=False)
class Elementwise:
    name: str
    typing: Typing
    numpy: Callable[..., Any]
    """Takes the operands and `out=`."""
    c: str
    """`{0}`, `{1}` are the operands; `{f}` is the suffix of C's float functions."""
    derivative: Callable[..., Sequence[Any]] | None
    """From the cotangent, the result and the operands to each operand's cotangent."""
    c_helper: str


TABLE: dict[str, Elementwise] = {}


def row(
    name: str,
    typing: Typing,
    numpy: Callable[..., Any],
    c: str,
    derivative: Callable[..., Sequence[Any]] | None = None,
    c_helper: str = "",
) -> None:
    TABLE[name] = Elementwise(name, typing, numpy, c, derivative, c_helper)


def _select(condition: Array, a: Array, b: Array, out: Array) -> None:
    """np.where branches, and is ten times slower on an irregular mask than these bit tricks."""
    if out.size < 512:
        out[...] = np.where(condition, a, b)
        return
    if b.size == 1 and condition.size * 8 <= out.size:  # long runs, such as an image's border
        np.copyto(out, a)
        np.copyto(out, b, where=~condition)
        return
    a, b, bits = (x.view(f"u{out.itemsize}") for x in (a, b, out))
    if b.size == 1 and not b.item():
        np.multiply(a, condition, out=bits)
    elif a.size == 1 and not a.item():
        np.multiply(b, ~condition, out=bits)
    else:
        np.bitwise_xor(np.multiply(a ^ b, condition), b, out=bits)


def _sigmoid(x: Array, out: Array) -> None:
    np.reciprocal(np.exp(-x) + 1, out=out)


def _extremum_derivative(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    share = where(apply("equal", a, b), g * 0.5, g)
    return [where(apply("equal", x, y), share, 0) for x in (a, b)]


def _power_derivative(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    # Both are 0 in the limit where the plain formulas give 0 * inf.
    flat, at_zero = apply("equal", b, 0), apply("equal", a, 0) & (b >= 0)
    return g * b * a ** where(flat, 1, b - 1), where(at_zero, 0, g * y * apply("log", a))


ANY, NUMBER, FLOAT, BITS, COMPARISON, SELECTION = Typing

# fmt: off
row("add", ANY, np.add, "{0} + {1}", lambda g, y, a, b: (g, g))
row("subtract", NUMBER, np.subtract, "{0} - {1}", lambda g, y, a, b: (g, -g))
row("multiply", ANY, np.multiply, "{0} * {1}", lambda g, y, a, b: (g * b, g * a))
row("divide", FLOAT, np.divide, "{0} / {1}", lambda g, y, a, b: (g / b, -(g * y) / b))
row("negative", NUMBER, np.negative, "-{0}", lambda g, y, a: (-g,))
row("abs", NUMBER, np.abs, "{0} <= 0 ? 0 - {0} : {0}",
    lambda g, y, a: (where(a > 0, g, where(a < 0, -g, 0)),))
row("power", FLOAT, np.power, "pow{f}({0}, {1})", _power_derivative)
row("sqrt", FLOAT, np.sqrt, "sqrt{f}({0})", lambda g, y, a: (g / (y + y),))
row("exp", FLOAT, np.exp, "exp{f}({0})", lambda g, y, a: (g * y,))
row("expm1", FLOAT, np.expm1, "expm1{f}({0})", lambda g, y, a: (g * (y + 1),))
row("log", FLOAT, np.log, "log{f}({0})", lambda g, y, a: (g / a,))
row("sin", FLOAT, np.sin, "sin{f}({0})", lambda g, y, a: (g * apply("cos", a),))
row("cos", FLOAT, np.cos, "cos{f}({0})", lambda g, y, a: (-g * apply("sin", a),))
row("tanh", FLOAT, np.tanh, "tanh{f}({0})", lambda g, y, a: (g * (1 - y * y),))
row("sigmoid", FLOAT, _sigmoid, "1 / (1 + exp{f}(-{0}))", lambda g, y, a: (g * y * (1 - y),))
row("maximum", ANY, np.maximum, "{0} > {1} || {0} != {0} ? {0} : {1}", _extremum_derivative)
row("minimum", ANY, np.minimum, "{0} < {1} || {0} != {0} ? {0} : {1}", _extremum_derivative)
row("equal", COMPARISON, np.equal, "{0} == {1}")
row("not_equal", COMPARISON, np.not_equal, "{0} != {1}")
row("less", COMPARISON, np.less, "{0} < {1}")
row("less_equal", COMPARISON, np.less_equal, "{0} <= {1}")
row("bitwise_and", BITS, np.bitwise_and, "{0} & {1}")
row("bitwise_or", BITS, np.bitwise_or, "{0} | {1}")
row("invert", BITS, np.invert, "cw_invert({0})", c_helper=(
    "template <class T> __device__ __forceinline__ T cw_invert(T x) { return ~x; }\n"
    "__device__ __forceinline__ bool cw_invert(bool x) { return !x; }"))
row("where", SELECTION, _select, "{0} ? {1} : {2}",
    lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)))

# Rows with a leading underscore serve formulas, and are no public functions.
row("_at_least", NUMBER, np.maximum, "{0} <= {1} ? {1} : {0}",
    lambda g, y, a, floor: (where(y <= floor, 0, g), None))
row("_quotient", BITS, np.floor_divide, "{0} / {1}")  # of indices, which are never negative
row("_philox", BITS, philox.words, "cw_philox({0}, {1}, {2})", c_helper=philox.C_SOURCE)
# fmt: on

REDUCTIONS = {"sum": TABLE["add"], "max": TABLE["maximum"], "min": TABLE["minimum"]}
