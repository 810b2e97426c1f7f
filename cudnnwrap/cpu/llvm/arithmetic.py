"""Scalar expressions as LLVM's. A row of the elementwise table is read from its C expression."""

import ctypes
import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu.llvm.builder import FLOATS, SIZES, IRValue
from cudnnwrap.cpu.llvm.machine import machine
from cudnnwrap.ir.expr import philox
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.expr.table import ElementwiseRow

KINDS = {
    DataType.BOOL: "i1",
    DataType.UINT8: "i8",
    DataType.INT32: "i32",
    DataType.INT64: "i64",
    DataType.FLOAT16: "half",
    DataType.BFLOAT16: "i16",
    DataType.FLOAT32: "float",
    DataType.FLOAT64: "double",
}
_INSTRUCTIONS = {"sqrt", "floor", "ceil", "trunc", "rint"}
_TOKEN = re.compile(r"\{\d\}|\w+(?:\{f\})?|[<>=!]=|\|\||\S")
_OPERATORS: list[dict[str, Callable[[Any, Any], IRValue]]] = [  # by C's precedence
    {"||": operator.or_},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": IRValue.equals, "!=": IRValue.differs},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": operator.truediv},
]
_FIRST_NUMERIC = 5


def can_compute(expr: Expr) -> bool:
    if expr.dtype not in KINDS or (expr.dtype is DataType.FLOAT16 and not machine().has_float16):
        return False
    return expr.op != "apply" or _is_readable(_text(expr.detail), expr.dtype.is_float)


def _text(row: ElementwiseRow) -> str:
    return row.c.replace("{u}", "")  # LLVM's integers wrap without a cast


@functools.cache
def _is_readable(text: str, is_float: bool) -> bool:
    """Whether `_Reader` knows all of it. NumPy computes any other row."""
    known = {*"?:(),", "cw_invert", "cw_philox", *["cw_power"] * is_float}.union(*_OPERATORS)
    return not re.search(r"&&|<<|>>", text) and all(
        token in known
        or re.fullmatch(r"\d+|\{\d\}", token)
        or (token.endswith("{f}") and hasattr(ctypes.CDLL(None), token.removesuffix("{f}")))
        for token in _TOKEN.findall(text)
    )


def convert(x: IRValue, kind: str) -> IRValue:
    """As C converts. bfloat16 is held as i16, and only ever meets float."""
    if x.kind == kind:
        return x
    if kind == "i1":
        return x.differs(0)
    if x.kind == "i16":
        return (x.to("zext", "i32") << 16).to("bitcast", "float")
    if kind == "i16":
        bits = x.to("bitcast", "i32")
        return (
            x.differs(x).select(0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to("trunc", kind)
        )
    unsigned, grows = x.kind in ("i1", "i8"), SIZES[kind] >= SIZES[x.kind]
    if x.kind in FLOATS and kind in FLOATS:
        return x.to("fpext" if grows else "fptrunc", kind)
    if x.kind in FLOATS:
        return _saturated(x, kind)
    if kind in FLOATS:
        return x.to("uitofp" if unsigned else "sitofp", kind)
    return x.to("trunc" if not grows else "zext" if unsigned else "sext", kind)


def _saturated(x: IRValue, kind: str) -> IRValue:
    """A float as the nearest integer of this kind towards 0, and NaN as 0."""
    if kind == "i8":
        return (x > 0).select((x < 255).select(x, 255), 0).to("fptosi", "i32").to("trunc", kind)
    end = 1 << 8 * SIZES[kind] - 1
    inside = (x >= -end).select(x, (x < 0).select(x.code.constant(-end, x.kind, x.lanes), 0))
    return (x >= end).select(end - 1, inside.to("fptosi", kind))


def apply(row: ElementwiseRow, operands: Sequence[IRValue], kind: str) -> IRValue:
    return convert(_Reader(_text(row), operands).choice(), kind)


class _Reader:
    """Evaluates a C expression as it reads it. Whole numbers in it stay Python's."""

    def __init__(self, text: str, operands: Sequence[IRValue]) -> None:
        self._tokens, self._operands = ["", *reversed(_TOKEN.findall(text))], operands

    def _takes(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._tokens.pop())

    def choice(self) -> Any:
        condition = self._binary(0)
        if not self._takes("?"):
            return condition
        a, _, b = self.choice(), self._takes(":"), self.choice()
        return condition.select(*_common(a, b))

    def _binary(self, level: int) -> Any:
        if level == len(_OPERATORS):
            return self._unary()
        left = self._binary(level + 1)
        while self._tokens[-1] in _OPERATORS[level]:
            function, right = _OPERATORS[level][self._tokens.pop()], self._binary(level + 1)
            if level >= _FIRST_NUMERIC:
                left, right = _promoted(left), _promoted(right)
            left = function(*self._operands[0].code.alike(*_common(left, right)))
        return left

    def _unary(self) -> Any:
        token = self._tokens.pop()
        if token == "-":
            x = _promoted(self._unary())
            return x.code.value(x.kind, x.lanes, f"fneg {x}") if x.kind in FLOATS else 0 - x
        if token.isdigit() or token.startswith("{"):
            return int(token) if token.isdigit() else self._operands[int(token[1])]
        if token != "(":
            self._takes("(")
        arguments = [self.choice()]
        while self._takes(","):
            arguments.append(self.choice())
        self._takes(")")
        return arguments[0] if token == "(" else _function(token.removesuffix("{f}"), arguments)


def _promoted(x: Any) -> Any:
    return convert(x, "i32") if isinstance(x, IRValue) and x.kind in ("i1", "i8") else x


def _common(a: Any, b: Any) -> tuple[Any, Any]:
    if not (isinstance(a, IRValue) and isinstance(b, IRValue)):
        return a, b
    kind = max(a.kind, b.kind, key=list(SIZES).index)
    return convert(a, kind), convert(b, kind)


def _function(name: str, arguments: list[IRValue]) -> IRValue:
    x, code = arguments[0], arguments[0].code
    if name == "cw_invert":
        return x ^ -1
    if name == "cw_philox":
        seed, draw, index = arguments
        words = philox.block_words(seed, draw, index >> 2)
        odd, late = (index & 1).differs(0), (index & 2).differs(0)
        return late.select(odd.select(words[3], words[2]), odd.select(words[1], words[0]))
    if name in _INSTRUCTIONS:
        return code.call(f"llvm.{name}.{x.suffix}", x.kind, x.lanes, x)
    name = ("pow" if name == "cw_power" else name) + "f" * (x.kind == "float")
    arguments, size = code.alike(*arguments), SIZES[x.kind]
    if not (lanes := arguments[0].lanes):
        return code.call(name, x.kind, 0, *arguments)
    whole = machine().vector_function(name, len(arguments), size)
    width = machine().vector_bytes // size if whole else 1
    result = code.constant(0, x.kind, lanes)
    for start in range(0, lanes, width):
        if whole:
            order = [min(start + lane, lanes - 1) for lane in range(width)]
            part = code.call(whole, x.kind, width, *(each.shuffled(order) for each in arguments))
        else:
            part = code.call(name, x.kind, 0, *(each.lane(start) for each in arguments)).spread(1)
        order = [n + lanes * (start <= n < start + width) for n in range(lanes)]
        result = result.shuffled(order, part.shuffled([n % width for n in range(lanes)]))
    return result
