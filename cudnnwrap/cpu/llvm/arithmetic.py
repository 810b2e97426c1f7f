"""Renders casts, and the rows of the elementwise table, as LLVM's instructions."""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu.llvm.builder import FLOATS, SIZES, UNSIGNED, IRValue, LocalVariable
from cudnnwrap.cpu.llvm.erfc import erfc
from cudnnwrap.cpu.llvm.exp import exp
from cudnnwrap.cpu.llvm.machine import machine
from cudnnwrap.ir.expr import philox
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.expr.table import ElementwiseRow
from cudnnwrap.ir.expr.terms import Argument, Builtin, Libm, Term

LLVM_TYPES = {
    DataType.BOOL: "i1",
    DataType.UINT8: "u8",
    DataType.INT8: "i8",
    DataType.UINT16: "u16",
    DataType.INT16: "i16",
    DataType.UINT32: "u32",
    DataType.INT32: "i32",
    DataType.UINT64: "u64",
    DataType.INT64: "i64",
    DataType.FLOAT16: "half",
    DataType.BFLOAT16: "bfloat",
    DataType.FLOAT32: "float",
    DataType.FLOAT64: "double",
}
_BFLOAT16_NAN = 0x7FC0
_NAN_OR_SUBNORMAL = 0b1010_0001
"""The classes, as vfpclassps numbers them, that the processor rounds to bfloat16 in another way."""
_FLOATS_IN_AVX512 = 16
_INTRINSICS = {"sqrt", "floor", "ceil", "trunc", "rint", "copysign"}
"""The functions of libm for which processors have an instruction."""
_INLINE = {"exp": exp, "erfc": erfc}
"""The functions of libm that are computed in line for float32."""
_OPAQUE = "nobuiltin nounwind willreturn memory(none)"
"""Keeps LLVM from rewriting a call of libm on a constant. A generic kernel, in which that number
is an argument, would then round differently."""

_Binary = Callable[[Any, Any], IRValue]
_ON_BITS: dict[str, _Binary] = {
    "||": operator.or_,
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "==": IRValue.equals,
    "!=": IRValue.differs,
}
_ON_NUMBERS: dict[str, _Binary] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<<": operator.lshift,
    ">>": IRValue.shifted_with_sign,
}
"""A bool must be widened for these, since LLVM would take true as -1."""
_OPERATORS = _ON_BITS | _ON_NUMBERS


def can_compute(expr: Expr) -> bool:
    """Whether this module can render the expression's own op. If not, NumPy runs the kernel."""
    if expr.dtype not in LLVM_TYPES or (
        expr.dtype is DataType.FLOAT16 and not machine().has_float16
    ):
        return False
    return expr.op != "apply" or _supports_row(expr.detail, expr.dtype.is_float)


@functools.cache
def _supports_row(row: ElementwiseRow, is_float: bool) -> bool:
    return all(_supports_term(term, is_float) for term in row.term.walk())


def _supports_term(term: Term, is_float: bool) -> bool:
    if isinstance(term, Libm):
        return hasattr(ctypes.CDLL(None), term.name)
    if isinstance(term, Builtin):
        return term.name in (_FLOAT_BUILTINS if is_float else _INTEGER_BUILTINS)
    return isinstance(term, Argument) or term.name in {*_OPERATORS, "select", "negative"}


def convert(x: IRValue, element_type: str) -> IRValue:
    """Converts as C does. A bfloat converts only to and from float."""
    if x.element_type == element_type:
        return x
    if element_type == "i1":
        return x.differs(0)
    if x.element_type == "bfloat":
        return (x.to("zext", "i32") << 16).to("bitcast", "float")
    if element_type == "bfloat":
        return _to_bfloat(x)
    unsigned = x.element_type == "i1" or x.element_type in UNSIGNED
    grows = x.element_type == "i1" or SIZES[element_type] > SIZES[x.element_type]
    if x.element_type in FLOATS and element_type in FLOATS:
        return x.to("fpext" if grows else "fptrunc", element_type)
    if x.element_type in FLOATS:
        return _saturated(x, element_type)
    if element_type in FLOATS:
        return x.to("uitofp" if unsigned else "sitofp", element_type)
    if not grows:
        same_bits = SIZES[element_type] == SIZES[x.element_type]
        return x.to("bitcast" if same_bits else "trunc", element_type)
    return x.to("zext" if unsigned else "sext", element_type)


def _to_bfloat(x: IRValue) -> IRValue:
    """Rounds to nearest even: in one instruction if there is one, and all lanes are ordinary."""
    code = x.code
    if not (machine().has_bfloat16 and x.lanes and x.lanes % _FLOATS_IN_AVX512 == 0):
        return _to_bfloat_by_integers(x)
    result, classes = LocalVariable(to_bfloat_flushing(x)), code.constant(_NAN_OR_SUBNORMAL, "i32")
    special = [
        code.call("llvm.x86.avx512.fpclass.ps.512", "i1", part.lanes, part, classes)
        for part in _registers(x)
    ]
    with code.when(functools.reduce(operator.or_, special).any()):
        result.set(_to_bfloat_by_integers(x))
    return result.get()


def _to_bfloat_by_integers(x: IRValue) -> IRValue:
    bits = x.to("bitcast", "i32")
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return x.differs(x).select(_BFLOAT16_NAN, nearest_even).to("trunc", "bfloat")


def to_bfloat_flushing(x: IRValue) -> IRValue:
    """Rounds whole registers with vcvtneps2bf16, which takes subnormals as 0."""
    name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
    first, *rest = (
        x.code.call(name, "bf16", part.lanes, part).reinterpreted("bfloat")
        for part in _registers(x)
    )
    for part in rest:
        widened = part.shuffled([n % part.lanes for n in range(first.lanes)])
        first = first.shuffled(range(first.lanes + part.lanes), widened)
    return first


def _registers(x: IRValue) -> list[IRValue]:
    size = _FLOATS_IN_AVX512
    return [x.shuffled(range(n, n + size)) for n in range(0, x.lanes, size)]


def _saturated(x: IRValue, element_type: str) -> IRValue:
    """A float cut towards 0 and clamped to the integer type's range. NaN gives 0."""
    bits, unsigned = 8 * SIZES[element_type], element_type in UNSIGNED
    least, end = (0, 1 << bits) if unsigned else (-1 << bits - 1, 1 << bits - 1)
    inside = (x >= least).select(
        x, (x < 0).select(x.code.constant(least, x.element_type, x.lanes), 0)
    )
    return (x >= end).select(end - 1, inside.to("fptoui" if unsigned else "fptosi", element_type))


def apply(row: ElementwiseRow, operands: Sequence[IRValue], element_type: str) -> IRValue:
    """Emits the row on these operands, and returns its result as `element_type`."""
    return convert(_emit(row.term, operands), element_type)


def _emit(term: Term | float, operands: Sequence[IRValue]) -> Any:
    """The term's value. A Python integer stays one, and takes the type of what it meets."""
    code = operands[0].code
    if isinstance(term, Argument):
        return operands[term.position]
    if not isinstance(term, Term):
        return code.constant(term, operands[-1].element_type) if isinstance(term, float) else term
    args = [_emit(arg, operands) for arg in term.args]
    if isinstance(term, Libm):
        return _call_libm(term.name, code.broadcast(*args))
    if isinstance(term, Builtin):
        return (_FLOAT_BUILTINS | _INTEGER_BUILTINS)[term.name](*args)
    if term.name == "select":
        condition, a, b = args
        return convert(condition, "i1").select(*_in_common_type(a, b))
    if term.name == "negative":
        x = _promoted(args[0])
        return (
            code.value(x.element_type, x.lanes, f"fneg {x}") if x.element_type in FLOATS else 0 - x
        )
    if term.name in _ON_NUMBERS:
        args = [_promoted(x) for x in args]
    return _OPERATORS[term.name](*code.broadcast(*_in_common_type(*args)))


def _promoted(x: Any) -> Any:
    """As in C, a bool computes as int32. Narrow integers need not, since they wrap alike."""
    return convert(x, "i32") if isinstance(x, IRValue) and x.element_type == "i1" else x


def _in_common_type(a: Any, b: Any) -> tuple[Any, Any]:
    if not (isinstance(a, IRValue) and isinstance(b, IRValue)):
        return a, b
    element_type = max(a.element_type, b.element_type, key=list(SIZES).index)
    return convert(a, element_type), convert(b, element_type)


def _call_libm(name: str, arguments: Sequence[IRValue]) -> IRValue:
    """Calls a function of libm on each lane, a whole register at a time where glibc can."""
    x = arguments[0]
    code, element_type, lanes = x.code, x.element_type, x.lanes
    if name in _INTRINSICS:
        return code.call(f"llvm.{name}.{x.suffix}", element_type, lanes, *arguments)
    if name == "nextafter":  # of which glibc has no vector version
        return _nextafter(*arguments)
    if element_type == "float":
        if name in _INLINE:
            return _INLINE[name](x)
        name += "f"
    if not lanes:
        return code.call(name, element_type, 0, *arguments, attributes=_OPAQUE)
    vectorized = machine().vector_function(name, len(arguments), SIZES[element_type])
    width = machine().vector_bytes // SIZES[element_type] if vectorized else 1
    result = code.constant(0, element_type, lanes)
    for start in range(0, lanes, width):
        if vectorized:
            order = [min(start + lane, lanes - 1) for lane in range(width)]
            part = code.call(
                vectorized, element_type, width, *(each.shuffled(order) for each in arguments)
            )
        else:
            scalars = (each.lane(start) for each in arguments)
            part = code.call(name, element_type, 0, *scalars, attributes=_OPAQUE).splat(1)
        # Lanes from `start` on are replaced by the part, which is the shuffle's second vector.
        order = [lanes + n if start <= n < start + width else n for n in range(lanes)]
        result = result.shuffled(order, part.shuffled([n % width for n in range(lanes)]))
    return result


def _nextafter(x: IRValue, y: IRValue) -> IRValue:
    """Floats of one sign have the order of their bits."""
    x = x.equals(0).select(_call_libm("copysign", [x, y]), x)
    bits = x.to("bitcast", f"i{8 * SIZES[x.element_type]}")
    moved = ((x < y) ^ (bits < 0)).select(bits + 1, bits - 1).to("bitcast", x.element_type)
    return ((x < y) | (x > y)).select(moved, x.equals(y).select(y, x + y))


def _philox(seed: IRValue, draw: IRValue, index: IRValue) -> IRValue:
    words = philox.block_words(seed, draw, index >> 2)
    is_odd, is_upper = (index & 1).differs(0), (index & 2).differs(0)
    return is_upper.select(is_odd.select(words[3], words[2]), is_odd.select(words[1], words[0]))


def _divmod(a: IRValue, b: IRValue) -> tuple[IRValue, IRValue]:
    """Python's `divmod` of integers, but both are 0 for a divisor of 0."""
    a, b = a.code.broadcast(a, b)
    # The processor traps on 0, and on the least value divided by -1.
    is_zero, is_minus_one = b.equals(0), (b < 0) & b.equals(-1)
    divisor = (is_zero | is_minus_one).select(1, b)
    truncated = a / divisor
    rest = a - truncated * divisor
    rounded_up = rest.differs(0) & ((rest ^ b) < 0)
    quotient = is_minus_one.select(0 - a, truncated - convert(rounded_up, a.element_type))
    return is_zero.select(0, quotient), rounded_up.select(rest + b, rest)


_FLOAT_BUILTINS: dict[str, Callable[..., IRValue]] = {
    "power": lambda a, b: _call_libm("pow", a.code.broadcast(a, b)),
}
_INTEGER_BUILTINS: dict[str, Callable[..., IRValue]] = {
    "invert": lambda x: x ^ -1,
    "shift_in_range": lambda n: (n >= 0) & (n < 8 * SIZES[n.element_type]),
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "philox": _philox,
}
