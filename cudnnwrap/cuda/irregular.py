"""Scatter and running sums, which are no loops of independent points."""

from collections.abc import Callable, Mapping, Sequence

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen import arithmetic, complex
from cudnnwrap.cuda.codegen.geometry import THREADS
from cudnnwrap.cuda.codegen.source import PRELUDE
from cudnnwrap.cuda.codegen.statements import C_TYPES, cast
from cudnnwrap.cuda.raw import Parameter, RawKernel
from cudnnwrap.ir.expr.table import REDUCTIONS
from cudnnwrap.library.composite import in_sequence
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

Compile = Callable[[str, str, Sequence[Parameter]], RawKernel]

_COMBINE = """typedef {type} T;
__device__ __forceinline__ T combine(T first, T second) {{
  const {wide} a = {a}, b = {b}, result = {result};
  return {narrowed};
}}"""

_SCATTER = """extern "C" __global__ void scatter(
    const unsigned char* index_bytes, const unsigned char* value_bytes, unsigned char* out_bytes,
    long long count, long long columns, long long rows) {{
  const long long* indices = (const long long*)index_bytes;
  const T* values = (const T*)value_bytes;
  T* out = (T*)out_bytes;
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  {body}
}}"""
_ATOMICALLY = """if (at >= count * columns) return;
  const long long row = indices[at / columns];
  if (row < 0 || row >= rows) return;
  T* cell = out + row * columns + at % columns;
  const T value = values[at];
  {update};"""
_IN_ORDER = """for (long long n = 0; at < columns && n < count; ++n) {
    const long long row = indices[n];
    if (row < 0 || row >= rows) continue;
    out[row * columns + at] = combine(out[row * columns + at], values[n * columns + at]);
  }"""

# The maximum starts at zero, and from there up floats are ordered as their bits are. A NaN gets
# the largest bits, so that it wins.
_ATOMIC_UPDATES = {
    ("sum", DataType.INT32): "atomicAdd(cell, value)",
    ("sum", DataType.INT64): "atomicAdd((unsigned long long*)cell, (unsigned long long)value)",
    ("sum", DataType.FLOAT32): "atomicAdd(cell, value)",
    ("sum", DataType.FLOAT64): "atomicAdd(cell, value)",
    ("max", DataType.INT32): "atomicMax(cell, value)",
    ("max", DataType.INT64): "atomicMax(cell, value)",
    ("max", DataType.FLOAT32): (
        "atomicMax((int*)cell, value != value ? 0x7fffffff : __float_as_int(value))"
    ),
    ("max", DataType.FLOAT64): (
        "atomicMax((long long*)cell, "
        "value != value ? 0x7fffffffffffffffLL : __double_as_longlong(value))"
    ),
}

_CUMSUM = """extern "C" __global__ void cumsum(
    const unsigned char* x_bytes, unsigned char* y_bytes,
    long long lines, long long length, long long inner) {
  const T* x = (const T*)x_bytes;
  T* y = (T*)y_bytes;
  const long long line = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (line >= lines) return;
  long long at = line / inner * length * inner + line % inner;
  T total = y[at] = x[at];
  for (long long n = 1; n < length; ++n) {
    at += inner;
    y[at] = total = combine(total, x[at]);
  }
}"""


def scatter(
    runtime: Runtime, compile: Compile, kind: str, operands: dict[str, TensorDescriptor]
) -> Operation:
    """By atomic updates, or else by one thread for each column, which takes the rows in order."""
    values, rows = operands["values"], operands["out"].shape[0]
    update = _ATOMIC_UPDATES.get((kind, values.dtype))
    order_matters = kind == "sum" and values.dtype.is_float and runtime.options.deterministic
    if update is None or order_matters:
        body, threads = _IN_ORDER, values.shape[1]
    else:
        body, threads = _ATOMICALLY.format(update=update), values.size
    source = _source(kind, values.dtype, _SCATTER.format(body=body))
    launch = _prepare(compile, source, "scatter", operands, [*values.shape, rows], threads)
    return _Launch(launch, operands, clears_output=True)


def cumsum(compile: Compile, x: TensorDescriptor) -> Operation:
    """One thread adds up each line."""
    (outer, length, inner), operands = x.shape, {"x": x, "y": x}
    source, lines = _source("sum", x.dtype, _CUMSUM), outer * inner
    launch = _prepare(compile, source, "cumsum", operands, [lines, length, inner], lines)
    return _Launch(launch, operands, clears_output=False)


def _source(kind: str, dtype: DataType, kernel: str) -> str:
    """The kernel after what it uses: the type `T`, and `combine` for the sum or maximum of two."""
    wide = dtype.widened
    combine = _COMBINE.format(
        type=C_TYPES[dtype],
        wide=C_TYPES[wide],
        a=cast("first", dtype, wide),
        b=cast("second", dtype, wide),
        result=arithmetic.expression(REDUCTIONS[kind], wide, "a", "b"),
        narrowed=cast("result", wide, dtype),
    )
    return "\n".join([PRELUDE, complex.C_SOURCE if dtype.is_complex else "", combine, kernel])


def _prepare(
    compile: Compile,
    source: str,
    name: str,
    operands: Mapping[str, TensorDescriptor],
    sizes: Sequence[int],
    threads: int,
) -> Operation:
    """The operands go in as bytes, so that one compiled kernel serves every shape."""
    pointers = [dense((0,), DataType.UINT8)] * len(operands)
    kernel = compile(source, name, [*pointers, *[DataType.INT64] * len(sizes)])
    return kernel.prepare(*sizes, grid=-(-threads // THREADS), block=THREADS)


class _Launch(Operation):
    default_beta = None

    def __init__(
        self, kernel: Operation, operands: Mapping[str, TensorDescriptor], clears_output: bool
    ) -> None:
        super().__init__(kernel.runtime, kernel.name, operands)
        self._kernel, self._clears_output, self.method = kernel, clears_output, kernel.method
        self.launches = 2 if clears_output else 1

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        launch = self._kernel.task(buffers, workspace, alpha, beta)
        if not self._clears_output:
            return launch
        address, nbytes, memory = buffers[-1].address, self.output.nbytes, self.runtime.memory
        return in_sequence([lambda stream: memory.fill(address, b"\0", nbytes, stream), launch])
