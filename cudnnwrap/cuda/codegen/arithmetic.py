"""Renders the rows of the elementwise table as expressions of CUDA C."""

import functools

from cudnnwrap.base.enums import DataType
from cudnnwrap.ir.expr.table import ElementwiseRow
from cudnnwrap.ir.expr.terms import Argument, Builtin, Libm, Term

_BY_PRECEDENCE = [
    ["select"],
    ["||"],
    ["|"],
    ["^"],
    ["&"],
    ["==", "!="],
    ["<", "<=", ">", ">="],
    ["<<", ">>"],
    ["+", "-"],
    ["*", "/"],
    ["negative"],
    ["real", "imag", "conj"],
]
_PRECEDENCE = {name: level for level, names in enumerate(_BY_PRECEDENCE) for name in names}
_FORMS = {
    "select": "{} ? {} : {}",
    "negative": "-{}",
    "real": "{}.re",
    "imag": "{}.im",
    "conj": "cw_conj({})",
}
"""The operators that are not written between two operands."""

# C leaves the overflow of a signed integer undefined, so these operators compute as unsigned.
_MAY_OVERFLOW = {"+", "-", "*", "<<", "negative"}
_SIGNED = {DataType.INT32: "int", DataType.INT64: "long long"}


def expression(row: ElementwiseRow, dtype: DataType, *operands: str) -> str:
    """The row on these C operands. `dtype` is the result's, or for a comparison the operands'."""
    return _template(row.term, dtype).format(*operands)


@functools.cache
def _template(term: Term, dtype: DataType) -> str:
    """The term's text, with `{0}`, `{1}` and `{2}` for the row's operands."""
    return _render(term, dtype, 0)


def _render(term: Term | float, dtype: DataType, least_precedence: int) -> str:
    suffix = "f" if dtype is DataType.FLOAT32 else ""
    if not isinstance(term, Term):
        text = f"{term!r}{suffix}" if isinstance(term, float) else str(term)
        return f"({text})" if term < 0 else text
    if isinstance(term, Argument):
        return f"{{{term.position}}}"
    if isinstance(term, Libm | Builtin):
        name = term.name + suffix if isinstance(term, Libm) else f"cw_{term.name}"
        return f"{name}({', '.join(_render(arg, dtype, 0) for arg in term.args)})"

    precedence = _PRECEDENCE[term.name]
    args = [_render(arg, dtype, precedence + 1) for arg in term.args]
    form = _FORMS.get(term.name, f"{{}} {term.name} {{}}")
    if term.name in _MAY_OVERFLOW and dtype in _SIGNED:
        # One unsigned operand makes C convert the other.
        signed = _SIGNED[dtype]
        args[0] = f"(unsigned {signed}){args[0]}"
        return f"({signed})({form.format(*args)})"
    text = form.format(*args)
    return f"({text})" if precedence < least_precedence else text
