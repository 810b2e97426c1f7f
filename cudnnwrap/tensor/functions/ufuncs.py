"""One public function for each row of the elementwise table. `ufuncs.pyi` lists them for tools.

They are made here rather than written as `def`s so that a wrong number of operands raises
`ArgumentTypeError` without the cost of a wrapper.
"""

import inspect
from collections.abc import Callable
from typing import Any

from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.ir.expr.table import TABLE, ElementwiseRow, Typing
from cudnnwrap.tensor.tensor import Tensor, elementwise

_OPERAND = "A tensor, or anything that `cw.tensor` takes."
_OPERANDS = "Tensors, arrays or numbers, which broadcast against each other."
_ARGUMENTS = {
    ("x",): f"x: {_OPERAND}",
    ("x1", "x2"): f"x1, x2: {_OPERANDS}",
    ("condition", "x", "y"): f"condition: True where it is not 0.\n    x, y: {_OPERANDS}",
}
"""NumPy's names for one, two and three operands, and their entry in the docstring."""
_NAMES = {len(names): names for names in _ARGUMENTS}

_RESULTS = {
    Typing.ANY: "A tensor of {shape} and {dtype}, which may be bool.",
    Typing.NUMBER: "A tensor of {shape} and {dtype}, which must not be bool.",
    Typing.FLOAT: "A tensor of {shape} and {dtype}, but float32 for integers and bool.",
    Typing.BITS: "A tensor of {shape} and {dtype}, which must not be a float.",
    Typing.ROUNDING: "A tensor of {shape} and {dtype}. Integers stay as they are.",
    Typing.PART: "A tensor of {shape} and real type, but float32 for integers and bool.",
    Typing.COMPARISON: "A bool tensor of {shape}.",
    Typing.SELECTION: "A tensor of the shape to which all three broadcast, in the common type of "
    "`x` and `y`.",
}


def _docstring(row: ElementwiseRow) -> str:
    summary, _, details = row.doc.partition(". ")
    notes = [details] if details else []
    if row.derivative is None:
        notes.append("No derivative flows through it.")
    notes.append("It works on each element.")
    if row.complex:
        notes.append("It takes complex numbers too.")
    if row.arity == 1:
        result = _RESULTS[row.typing].format(shape="`x`'s shape", dtype="type")
    else:
        result = _RESULTS[row.typing].format(shape="the broadcast shape", dtype="common type")
    sections = [
        summary.removesuffix(".") + ".",
        "\n".join(notes).replace(". ", ".\n"),
        f"Args:\n    {_ARGUMENTS[_NAMES[row.arity]]}",
        f"Returns:\n    {result}",
    ]
    if row.example:
        arguments, values = row.example
        sections.append(f"Example:\n    >>> cw.{row.name}({arguments}).tolist()\n    {values}")
    return "\n\n".join(sections)


def _signature(names: tuple[str, ...]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_ONLY  # as in NumPy and the array API standard
    parameters = [inspect.Parameter(name, kind, annotation="ArrayLike") for name in names]
    return inspect.Signature(parameters, return_annotation=Tensor)


_SIGNATURES = {arity: _signature(names) for arity, names in _NAMES.items()}


def _function(row: ElementwiseRow) -> Callable[..., Tensor]:
    name, arity = row.name, row.arity

    def function(*operands: Any) -> Tensor:
        if len(operands) != arity:
            raise ArgumentTypeError(f"{name} takes {arity} operand(s); got {len(operands)}")
        return elementwise(name, *operands)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = _docstring(row)
    vars(function)["__signature__"] = _SIGNATURES[arity]
    return function


__all__ = sorted(name for name in TABLE if not name.startswith("_"))
globals().update({name: _function(TABLE[name]) for name in __all__})
