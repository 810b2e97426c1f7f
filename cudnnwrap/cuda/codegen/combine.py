"""What the sources of scatter and the scans start with."""

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen import complex
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES, cast, expression
from cudnnwrap.cuda.codegen.source import PRELUDE
from cudnnwrap.ir.expr.table import ElementwiseRow

_FUNCTION = """__device__ __forceinline__ T {name}(T first, T second) {{
  const {wide} a = {a}, b = {b}, result = {result};
  return {narrowed};
}}"""


def with_functions(dtype: DataType, kernel: str, **rows: ElementwiseRow) -> str:
    """Defines the type `T`, and by each name its row as a function of two, before `kernel`."""
    wide = dtype.widened
    functions = [
        _FUNCTION.format(
            name=name,
            wide=C_TYPES[wide],
            a=cast("first", dtype, wide),
            b=cast("second", dtype, wide),
            result=expression(row, wide, "a", "b"),
            narrowed=cast("result", wide, dtype),
        )
        for name, row in rows.items()
    ]
    prelude = [PRELUDE, complex.C_SOURCE if dtype.is_complex else ""]
    return "\n".join([*prelude, f"typedef {C_TYPES[dtype]} T;", *functions, kernel])
