"""What the sources of scatter and the prefix sum start with."""

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen import complex
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES, cast, expression
from cudnnwrap.cuda.codegen.source import PRELUDE
from cudnnwrap.ir.expr.table import REDUCTIONS

_COMBINE = """typedef {type} T;
__device__ __forceinline__ T combine(T first, T second) {{
  const {wide} a = {a}, b = {b}, result = {result};
  return {narrowed};
}}"""


def with_combine(kind: str, dtype: DataType, kernel: str) -> str:
    """Defines the type `T`, and `combine` as the sum or maximum of two, before `kernel`."""
    wide = dtype.widened
    combine = _COMBINE.format(
        type=C_TYPES[dtype],
        wide=C_TYPES[wide],
        a=cast("first", dtype, wide),
        b=cast("second", dtype, wide),
        result=expression(REDUCTIONS[kind], wide, "a", "b"),
        narrowed=cast("result", wide, dtype),
    )
    return "\n".join([PRELUDE, complex.C_SOURCE if dtype.is_complex else "", combine, kernel])
