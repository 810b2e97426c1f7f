"""The CUDA C that combines rows of values into the rows of an output that indices name."""

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES
from cudnnwrap.cuda.codegen.combine import with_functions
from cudnnwrap.ir.expr.table import REDUCTIONS
from cudnnwrap.library.calls.kernels import ScatterCall

_SCATTER = """extern "C" __global__ void scatter(
    const unsigned char* index_bytes, const unsigned char* value_bytes, unsigned char* out_bytes,
    long long batch, long long count, long long columns, long long rows) {{
  const {index}* indices = (const {index}*)index_bytes;
  const T* values = (const T*)value_bytes;
  T* out = (T*)out_bytes;
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  {body}
}}"""
_ATOMICALLY = """if (at >= batch * count * columns) return;
  // Dividing takes several times as long with 64 bits.
  const long long n = (at | columns) >> 32 ? at / columns : (unsigned)at / (unsigned)columns;
  const long long row = indices[n], matrix = batch == 1 ? 0 : n / count;
  if (row < 0 || row >= rows) return;
  T* target = out + (matrix * rows + row - n) * columns + at;
  const T value = values[at];
  {update};"""
_IN_ORDER = """const long long matrix = at / columns, column = at % columns;
  for (long long n = matrix * count; matrix < batch && n < (matrix + 1) * count; ++n) {
    const long long row = indices[n];
    if (row < 0 || row >= rows) continue;
    T* target = out + (matrix * rows + row) * columns + column;
    *target = combine(*target, values[n * columns + column]);
  }"""

# CUDA has no atomic maximum of floats. The output starts at zero, and floats from zero up have
# the order of their bits as integers. A NaN gets the largest bits, so that it wins.
_ATOMIC_UPDATES = {
    ("sum", DataType.UINT32): "atomicAdd(target, value)",
    ("sum", DataType.INT32): "atomicAdd(target, value)",
    ("sum", DataType.UINT64): "atomicAdd(target, value)",
    ("sum", DataType.INT64): "atomicAdd((unsigned long long*)target, (unsigned long long)value)",
    ("sum", DataType.FLOAT32): "atomicAdd(target, value)",
    ("sum", DataType.FLOAT64): "atomicAdd(target, value)",
    ("max", DataType.UINT32): "atomicMax(target, value)",
    ("max", DataType.INT32): "atomicMax(target, value)",
    ("max", DataType.UINT64): "atomicMax(target, value)",
    ("max", DataType.INT64): "atomicMax(target, value)",
    ("max", DataType.FLOAT32): (
        "atomicMax((int*)target, value != value ? 0x7fffffff : __float_as_int(value))"
    ),
    ("max", DataType.FLOAT64): (
        "atomicMax((long long*)target, "
        "value != value ? 0x7fffffffffffffffLL : __double_as_longlong(value))"
    ),
}


def render(call: ScatterCall, deterministic: bool) -> tuple[str, int]:
    """The source of the function `scatter`, and the number of threads that it needs.

    It uses atomic updates if it can. Otherwise a thread for each column takes the rows in order.
    """
    kind, values, (batch, _, columns, _) = call.kind, call.values, call.sizes
    update = _ATOMIC_UPDATES.get((kind, values.dtype))
    order_matters = kind == "sum" and values.dtype.is_float and deterministic
    if update is None or order_matters:
        body, threads = _IN_ORDER, batch * columns
    else:
        body, threads = _ATOMICALLY.format(update=update), values.size
    kernel = _SCATTER.format(index=C_TYPES[call.index_type], body=body)
    return with_functions(values.dtype, kernel, combine=REDUCTIONS[kind]), threads
