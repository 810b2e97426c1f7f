"""The elementwise table: one row gives an op's NumPy function, C expression and derivative."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudnnwrap.base.enums import DataType
from cudnnwrap.ir.expr import philox, routines
from cudnnwrap.ir.expr.operand import apply, where

_TO_UNSIGNED = {DataType.INT32: "(unsigned)", DataType.INT64: "(unsigned long long)"}


class Typing(enum.Enum):
    """What an op does with the common type of its operands."""

    ANY = enum.auto()
    NUMBER = enum.auto()
    """Refuses bool."""
    FLOAT = enum.auto()
    """Takes integers as float32."""
    BITS = enum.auto()
    """Refuses floats."""
    ROUNDING = enum.auto()
    """Leaves integers as they are."""
    PART = enum.auto()
    """From a complex number to a real one."""
    COMPARISON = enum.auto()
    SELECTION = enum.auto()
    """The first operand is a condition."""


@dataclass(frozen=True, eq=False)
class ElementwiseRow:
    name: str
    typing: Typing
    numpy: Callable[..., Any]
    """Takes the operands and `out=`."""
    c: str
    """`{0}`, `{1}` are the operands; `{f}` is the suffix of C's float functions.

    `{u}` casts a signed integer to unsigned, whose overflow wraps where C leaves it undefined.
    """
    derivative: Callable[..., Sequence[Any]] | None
    """From the cotangent, the result and the operands to each operand's cotangent."""
    c_helper: str
    complex: bool
    """Whether it takes complex numbers. Unless it is a PART or conj, it is then holomorphic."""

    @property
    def calls_function(self) -> bool:
        """Whether it is more than a few operators."""
        return "{f}(" in self.c or bool(self.c_helper)

    def in_c(self, dtype: DataType, *operands: str) -> str:
        """The C expression on these operands, for a result of type `dtype`."""
        suffix = "f" if dtype is DataType.FLOAT32 else ""
        return self.c.format(*operands, f=suffix, u=_TO_UNSIGNED.get(dtype, ""))

    @property
    def arity(self) -> int:
        return sum(f"{{{position}}}" in self.c for position in range(3))


TABLE: dict[str, ElementwiseRow] = {}


def row(
    name: str,
    typing: Typing,
    numpy: Callable[..., Any],
    c: str,
    derivative: Callable[..., Sequence[Any]] | None = None,
    c_helper: str = "",
    complex: bool = False,
) -> None:
    TABLE[name] = ElementwiseRow(name, typing, numpy, c, derivative, c_helper, complex)


def _extremum_derivative(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    share = where(apply("equal", a, b), g * 0.5, g)
    return [where(apply("equal", x, y) | apply("not_equal", x, x), share, 0) for x in (a, b)]


def _power_derivative(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    # Both are 0 where the plain formulas give 0 * inf. Elsewhere b - 1 must stay even at b = 0,
    # for the derivative of this by b.
    flat = apply("equal", b, 0) & ~(abs(a) > 1e-12)
    at_zero = apply("equal", a, 0) & (apply("_real", b) >= 0)
    return g * (b * a ** where(flat, 0, b - 1)), g * (y * apply("log", where(at_zero, 1, a)))


def _quotient_derivative(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    # Of g and y, the one that stays in range is divided by b first.
    g_first = apply("equal", abs(g) < abs(y), abs(b) < 1)
    return g / b, -(where(g_first, g, y) / b) * where(g_first, y, g)


def _sigmoid_slope(a: Any) -> Any:
    """From the side of 0 where the sigmoid is small, since near 1, `1 - sigmoid` cancels."""
    small = apply("sigmoid", where(a > 0, -a, a))
    return small * (1 - small)


def _one_less_square(a: Any) -> Any:
    """`1 - a * a`, which cancels near 1, as the derivative of its factors does near 0."""
    return where(abs(a) < 0.5, 1 - a * a, (1 - a) * (1 + a))


def _angle_derivative(g: Any, size: Any, *parts: Any) -> Sequence[Any]:
    """`g * part / size**2` for each part, without the square, which could overflow."""
    size = _unless_zero(size, size)
    return [g / size * (part / size) for part in parts]


def _erf_derivative(g: Any, a: Any) -> Any:
    return g * apply("exp", -a * a) * (2 / math.sqrt(math.pi))


def _unless_zero(a: Any, size: Any) -> Any:
    """A divisor that is 1 where `a` is 0, for derivatives that count as 0 there."""
    return where(apply("equal", a, 0), 1, size)


ANY, NUMBER, FLOAT, BITS, ROUNDING, PART, COMPARISON, SELECTION = Typing

# Each row is also a public function, unless its name starts with an underscore.
# fmt: off
row("add", ANY, np.add, "{u}{0} + {1}", lambda g, y, a, b: (g, g), complex=True)
row("subtract", NUMBER, np.subtract, "{u}{0} - {1}", lambda g, y, a, b: (g, -g), complex=True)
row("multiply", ANY, np.multiply, "{u}{0} * {1}", lambda g, y, a, b: (g * b, g * a), complex=True)
row("divide", FLOAT, np.divide, "{0} / {1}", _quotient_derivative, complex=True)
row("negative", NUMBER, np.negative, "-{u}{0}", lambda g, y, a: (-g,), complex=True)
row("power", NUMBER, routines.power, "cw_power({0}, {1})", _power_derivative, routines.C_POWER,
    complex=True)
row("floor_divide", NUMBER, np.floor_divide, "cw_floor_divide({0}, {1})", None, routines.C_DIVISION)
row("remainder", NUMBER, np.remainder, "cw_remainder({0}, {1})",
    lambda g, y, a, b: (g, -g * (a // b)), routines.C_DIVISION)
row("abs", NUMBER, np.abs, "{0} <= 0 ? 0 - {u}{0} : {0}",
    lambda g, y, a: (g * apply("sign", a),))
row("sign", NUMBER, np.sign, "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)")
row("maximum", ANY, np.maximum, "{0} > {1} || {0} != {0} ? {0} : {1}", _extremum_derivative)
row("minimum", ANY, np.minimum, "{0} < {1} || {0} != {0} ? {0} : {1}", _extremum_derivative)
row("floor", ROUNDING, np.floor, "floor{f}({0})")
row("ceil", ROUNDING, np.ceil, "ceil{f}({0})")
row("trunc", ROUNDING, np.trunc, "trunc{f}({0})")
row("rint", ROUNDING, np.rint, "rint{f}({0})")

row("sqrt", FLOAT, np.sqrt, "sqrt{f}({0})", lambda g, y, a: (g / (y + y),), complex=True)
row("cbrt", FLOAT, np.cbrt, "cbrt{f}({0})", lambda g, y, a: (g / (3 * y * y),))
row("hypot", FLOAT, np.hypot, "hypot{f}({0}, {1})",
    lambda g, y, a, b: [g * (x / _unless_zero(y, y)) for x in (a, b)])
row("exp", FLOAT, np.exp, "exp{f}({0})", lambda g, y, a: (g * y,), complex=True)
row("exp2", FLOAT, np.exp2, "exp2{f}({0})", lambda g, y, a: (g * math.log(2) * y,))
row("expm1", FLOAT, np.expm1, "expm1{f}({0})", lambda g, y, a: (g * apply("exp", a),))
row("log", FLOAT, np.log, "log{f}({0})", lambda g, y, a: (g / a,), complex=True)
row("log2", FLOAT, np.log2, "log2{f}({0})", lambda g, y, a: (g / (a * math.log(2)),))
row("log10", FLOAT, np.log10, "log10{f}({0})", lambda g, y, a: (g / math.log(10) / a,))
row("log1p", FLOAT, np.log1p, "log1p{f}({0})", lambda g, y, a: (g / (a + 1),))
row("sigmoid", FLOAT, routines.sigmoid, "1 / (1 + exp{f}(-{0}))",
    lambda g, y, a: (g * _sigmoid_slope(a),))
row("erf", FLOAT, routines.erf, "erf{f}({0})", lambda g, y, a: (_erf_derivative(g, a),))
row("_erfc", FLOAT, routines.erfc, "erfc{f}({0})", lambda g, y, a: (_erf_derivative(-g, a),))

row("sin", FLOAT, np.sin, "sin{f}({0})", lambda g, y, a: (g * apply("cos", a),), complex=True)
row("cos", FLOAT, np.cos, "cos{f}({0})", lambda g, y, a: (-g * apply("sin", a),), complex=True)
row("tan", FLOAT, np.tan, "tan{f}({0})", lambda g, y, a: (g * (1 + y * y),))
row("arcsin", FLOAT, np.arcsin, "asin{f}({0})",
    lambda g, y, a: (g / apply("sqrt", _one_less_square(a)),))
row("arccos", FLOAT, np.arccos, "acos{f}({0})",
    lambda g, y, a: (-g / apply("sqrt", _one_less_square(a)),))
row("arctan", FLOAT, np.arctan, "atan{f}({0})",
    lambda g, y, a: (g / apply("hypot", a, 1) / apply("hypot", a, 1),))
row("arctan2", FLOAT, np.arctan2, "atan2{f}({0}, {1})",
    lambda g, y, a, b: _angle_derivative(g, apply("hypot", a, b), b, -a))
row("sinh", FLOAT, np.sinh, "sinh{f}({0})", lambda g, y, a: (g * apply("cosh", a),))
row("cosh", FLOAT, np.cosh, "cosh{f}({0})", lambda g, y, a: (g * apply("sinh", a),))
row("tanh", FLOAT, np.tanh, "tanh{f}({0})", lambda g, y, a: (g * (4 * _sigmoid_slope(a + a)),))
row("arcsinh", FLOAT, np.arcsinh, "asinh{f}({0})", lambda g, y, a: (g / apply("hypot", a, 1),))
row("arccosh", FLOAT, np.arccosh, "acosh{f}({0})",
    lambda g, y, a: (g / apply("sqrt", a - 1) / apply("sqrt", a + 1),))
row("arctanh", FLOAT, np.arctanh, "atanh{f}({0})", lambda g, y, a: (g / _one_less_square(a),))

row("equal", COMPARISON, np.equal, "{0} == {1}", complex=True)
row("not_equal", COMPARISON, np.not_equal, "{0} != {1}", complex=True)
row("less", COMPARISON, np.less, "{0} < {1}")
row("less_equal", COMPARISON, np.less_equal, "{0} <= {1}")
row("greater", COMPARISON, np.greater, "{0} > {1}")
row("greater_equal", COMPARISON, np.greater_equal, "{0} >= {1}")
row("bitwise_and", BITS, np.bitwise_and, "{0} & {1}")
row("bitwise_or", BITS, np.bitwise_or, "{0} | {1}")
row("bitwise_xor", BITS, np.bitwise_xor, "{0} ^ {1}")
row("invert", BITS, np.invert, "cw_invert({0})", None, routines.C_BITS)
row("left_shift", BITS, np.left_shift, "cw_shifts({1}) ? {u}{0} << {1} : 0", None,
    routines.C_BITS)
row("right_shift", BITS, np.right_shift, "cw_shifts({1}) ? {0} >> {1} : -({0} < 0)", None,
    routines.C_BITS)
row("where", SELECTION, routines.select, "{0} ? {1} : {2}",
    lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)), complex=True)

# Their derivatives follow PyTorch: the cotangent of z = x + iy is dL/dx + i dL/dy.
row("conj", ANY, np.conjugate, "cw_conj({0})", lambda g, y, z: (apply("conj", g),), complex=True)
row("angle", PART, routines.part("angle"), "atan2{f}({0}.im, {0}.re)", complex=True,
    derivative=lambda g, y, z: _angle_derivative(g, abs(z), 1j * z))
row("_modulus", PART, np.abs, "hypot{f}({0}.re, {0}.im)",
    lambda g, y, z: (g * (z / _unless_zero(z, y)),), complex=True)
row("_real", PART, routines.part("real"), "{0}.re",
    lambda g, y, z: (g.astype(z.dtype),), complex=True)

row("_at_least", NUMBER, np.maximum, "{0} <= {1} ? {1} : {0}",
    lambda g, y, a, floor: (where(y <= floor, 0, g), None))
# The second operand is a multiple of the first, and stays 0 where that is 0: see `times_mask`.
row("_keep_zero", FLOAT, routines.keep_zero, "{1} == {1} || {0} != 0 ? {1} : 0",
    lambda g, y, factor, product: (None, g))
row("_quotient", BITS, np.floor_divide, "{0} / {1}")  # of indices, which are never negative
row("_philox", BITS, philox.words, "cw_philox({0}, {1}, {2})", None, philox.C_SOURCE)
# fmt: on

REDUCTIONS = {"sum": TABLE["add"], "max": TABLE["maximum"], "min": TABLE["minimum"]}
