"""Launches scatter and the prefix sum. Their points depend on each other, so no `Kernel` fits."""

from collections.abc import Callable, Mapping, Sequence

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.geometry import THREADS
from cudnnwrap.cuda.codegen.prefix_sum import render as render_prefix_sum
from cudnnwrap.cuda.codegen.scatter import render as render_scatter
from cudnnwrap.library.compound import in_sequence
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.raw import Parameter, RawKernel
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

Compile = Callable[[str, str, Sequence[Parameter]], RawKernel]


def scatter(
    runtime: Runtime, compile: Compile, kind: str, operands: dict[str, TensorDescriptor]
) -> Operation:
    values, rows = operands["values"], operands["out"].shape[0]
    source, threads = render_scatter(kind, values, runtime.options.deterministic)
    launch = _prepare(compile, source, "scatter", operands, [*values.shape, rows], threads)
    return _Launch(launch, operands, clears_output=True)


def cumsum(compile: Compile, x: TensorDescriptor) -> Operation:
    outer, length, inner = x.shape
    source, operands, lines = render_prefix_sum(x.dtype), {"x": x, "y": x}, outer * inner
    launch = _prepare(compile, source, "cumsum", operands, [lines, length, inner], lines)
    return _Launch(launch, operands, clears_output=False)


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
    """A raw kernel under the operands' real layouts, after zeroing its output if need be."""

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
