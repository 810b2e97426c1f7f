"""Scatter and running sums, which are no loops of independent points. Their types are real."""

from collections.abc import Callable, Sequence

from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.composite import in_turn
from cudnnwrap.core.descriptors import TensorDescriptor
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.runtime import Runtime
from cudnnwrap.core.stream import Task
from cudnnwrap.cuda.geometry import THREADS
from cudnnwrap.cuda.raw import Parameter, RawKernel
from cudnnwrap.cuda.statements import C_TYPES

Compile = Callable[[str, str, Sequence[Parameter]], RawKernel]

_SCATTER = """extern "C" __global__ void scatter(
    const long long* indices, const {type}* values, {type}* out,
    long long count, long long columns) {{
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  {body}
}}"""
_ATOMICALLY = """if (at < count * columns)
    atomic{verb}(&out[indices[at / columns] * columns + at % columns], values[at]);"""
_IN_ORDER = """for (long long row = 0; at < columns && row < count; ++row)
    out[indices[row] * columns + at] += values[row * columns + at];"""

_CUMSUM = """extern "C" __global__ void cumsum(
    const {type}* x, {type}* y, long long lines, long long length, long long inner) {{
  const long long line = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  long long at = line / inner * length * inner + line % inner;
  {type} total = 0;
  for (long long n = 0; line < lines && n < length; ++n, at += inner) y[at] = total += x[at];
}}"""


def scatter(
    runtime: Runtime, compile: Compile, kind: str, operands: dict[str, TensorDescriptor]
) -> Operation:
    """Atomic additions come in any order, so a deterministic handler walks each column in one."""
    values, ordered = operands["values"], kind == "sum" and runtime.options.deterministic
    body = _IN_ORDER if ordered else _ATOMICALLY.format(verb="Add" if kind == "sum" else "Max")
    source = _SCATTER.format(type=C_TYPES[values.dtype], body=body)
    kernel = compile(source, "scatter", [*operands.values(), DataType.INT64, DataType.INT64])
    threads = values.shape[1] if ordered else values.size
    return _OntoZeros(kernel.prepare(*values.shape, grid=-(-threads // THREADS), block=THREADS))


def cumsum(compile: Compile, x: TensorDescriptor) -> Operation:
    kernel = compile(_CUMSUM.format(type=C_TYPES[x.dtype]), "cumsum", [x, x, *[DataType.INT64] * 3])
    lines = x.size // x.shape[1]
    return kernel.prepare(lines, *x.shape[1:], grid=-(-lines // THREADS), block=THREADS)


class _OntoZeros(Operation):
    default_beta, launches = None, 2

    def __init__(self, kernel: Operation) -> None:
        super().__init__(kernel.runtime, kernel.name, kernel.operands)
        self._kernel, self.method = kernel, kernel.method

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        address, nbytes, memory = buffers[-1].address, self.output.nbytes, self.runtime.memory
        add = self._kernel.task(buffers, workspace, alpha, beta)
        return in_turn([lambda stream: memory.fill(address, b"\0", nbytes, stream), add])
