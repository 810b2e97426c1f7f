"""The CUDA C for running products and linear recurrences, along the middle one of three axes.

They stay in order, since another grouping could overflow.
"""

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.combine import with_functions
from cudnnwrap.ir.expr.table import TABLE

_SCAN = """extern "C" __global__ void scan(
    {parameters}, unsigned char* __restrict__ y_bytes,
    long long lines, long long length, long long inner) {{
  const T {pointers};
  T* y = (T*)y_bytes;
  const long long line = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (line >= lines) return;
  long long at = line / inner * length * inner + line % inner;
  T total = y[at] = {first}[at];
  #pragma unroll 16  // so that many loads are under way
  for (long long n = 1; n < length; ++n) {{
    at += inner;
    y[at] = total = {step};
  }}
}}"""
_STEPS = {
    "a": "times(total, a[at])",
    "ab": "plus(times(a[at], total), b[at])",
}
"""By the names of the inputs: a cumprod and a recurrence."""


def render(inputs: str, dtype: DataType) -> str:
    """The source of the function `scan`, in which one thread runs along each line."""
    kernel = _SCAN.format(
        parameters=", ".join(f"const unsigned char* __restrict__ {x}_bytes" for x in inputs),
        pointers=", ".join(f"*{x} = (const T*){x}_bytes" for x in inputs),
        first=inputs[-1],
        step=_STEPS[inputs],
    )
    return with_functions(dtype, kernel, plus=TABLE["add"], times=TABLE["multiply"])
