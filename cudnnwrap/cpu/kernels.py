"""The `kernels` handle of the CPU: compiled, or on NumPy in blocks that all cores share."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from cudnnwrap.base.descriptors import Array, Shape, TensorDescriptor
from cudnnwrap.base.errors import DeviceError
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.compiling import TieredCompiler
from cudnnwrap.cpu.llvm.kernel import LlvmKernel, can_render
from cudnnwrap.cpu.llvm.prefix_sum import cumsum as llvm_cumsum
from cudnnwrap.cpu.llvm.scatter import scatter as llvm_scatter
from cudnnwrap.cpu.numpy.instructions import Instructions, NumpyCall, Register, Rows
from cudnnwrap.cpu.numpy.prefix_sum import cumsum
from cudnnwrap.cpu.numpy.scatter import scatter
from cudnnwrap.cpu.operation import (
    NO_WORKSPACE,
    CompiledOperation,
    NumpyOperation,
    Scratch,
    Workspace,
)
from cudnnwrap.cpu.steps import Steps
from cudnnwrap.cpu.threads import Job
from cudnnwrap.ir.expr.scalar import Access
from cudnnwrap.ir.expr.table import TABLE
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.calls.kernels import CumsumCall, KernelLaunch, ScatterCall
from cudnnwrap.library.compound import CallOperation
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Stream, Task

_BLOCK_POINTS = 1 << 18
"""Smaller blocks suit the cache, but their threads would mostly wait for the interpreter lock."""
_WORTH_COMPILING = 1 << 15
"""From this many points on, a kernel is compiled for its first call."""
_SHORT_KERNEL = 12
"""An assignment to a variable with more expressions than this is taken for an update rule."""
_ALL = slice(None)


class CpuKernels(Kernels):
    def __init__(self, runtime: Runtime, compiler: TieredCompiler) -> None:
        super().__init__(runtime)
        self._compiler = compiler

    @implements(KernelLaunch)
    def _kernel(self, call: KernelLaunch) -> Iterator[Operation]:
        if len(call.kernels) != 1:
            raise DeviceError("on this device, each kernel runs alone")
        (kernel,) = call.kernels
        # These two are compiled whatever their size: a trainer's update runs at every step, and
        # a random draw takes about 100 NumPy calls.
        is_update_rule = kernel.fault_flag is not None and len(kernel.expressions) > _SHORT_KERNEL
        draws = any(x.detail is TABLE["_philox"] for x in kernel.expressions)
        yield self._compiler.choose(
            is_update_rule or draws or kernel.count(kernel.all_axes) >= _WORTH_COMPILING,
            lambda: _NumpyKernel(self._runtime, call),
            lambda: _CompiledKernel(self._runtime, call) if can_render(kernel) else None,
        )

    @implements(ScatterCall)
    def _scatter(self, call: ScatterCall) -> Iterator[Operation]:
        compile = partial(llvm_scatter, call.kind, call.values, call.rows)
        yield self._handwritten(call, call.values, partial(scatter, call.kind), compile)

    @implements(CumsumCall)
    def _cumsum(self, call: CumsumCall) -> Iterator[Operation]:
        yield self._handwritten(call, call.x, cumsum, partial(llvm_cumsum, call.x))

    def _handwritten(
        self,
        call: CallSpec,
        data: TensorDescriptor,
        on_numpy: Callable[..., None],
        compile: Callable[[], Callable[..., Job]],
    ) -> Operation:
        """Choose between a routine's NumPy and compiled forms, by the size and type of `data`."""
        compilable = data.dtype.itemsize >= 4 and not data.dtype.is_complex
        arguments = self._runtime, call.name, call.operands
        return self._compiler.choose(
            data.size >= _WORTH_COMPILING,
            lambda: NumpyOperation(*arguments, on_numpy),
            lambda: CompiledOperation(*arguments, compile()) if compilable else None,
        )


def _block_shape(kernel: Kernel) -> Shape:
    """Cut the outermost axes that may be cut, until a block is small enough."""
    block = list(kernel.shape)
    for axis, extent in enumerate(kernel.shape):
        if math.prod(block) > _BLOCK_POINTS and not (kernel.staged and kernel.reduced >> axis & 1):
            most = max(_BLOCK_POINTS * extent // math.prod(block), 1)
            block[axis] = -(-extent // -(-extent // most))  # evens out the last block
    return tuple(block)


class _CompiledKernel(CallOperation):
    method = "compiled"

    def __init__(self, runtime: Runtime, call: KernelLaunch) -> None:
        super().__init__(runtime, call)
        (kernel,) = call.kernels
        workspace = Workspace()
        self._code = LlvmKernel(kernel, workspace)
        self.workspace_size = workspace.nbytes

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        addresses = [buffer.address for buffer in buffers]
        return Steps([self._code.job(addresses, workspace.address if workspace else 0)])


class _NumpyKernel(CallOperation):
    """One loop, or two if blocks cut a reduction: the second combines their partial results."""

    method = "numpy"

    def __init__(self, runtime: Runtime, call: KernelLaunch) -> None:
        super().__init__(runtime, call)
        (kernel,) = call.kernels
        workspace, block = Workspace(), _block_shape(kernel)
        chunks = tuple(-(-extent // step) for extent, step in zip(kernel.shape, block))
        self._unless = kernel.fault_flag
        self._partials: list[Scratch] = []
        if any(count > 1 and kernel.reduced >> axis & 1 for axis, count in enumerate(chunks)):
            first, finish = kernel.in_chunks(chunks)
            partials = first.operands[len(kernel.operands) :]
            self._partials = [workspace.reserve(d.shape, d.dtype) for d in partials]
            self._loops = [
                _BlockedLoop(first, block, workspace),
                _BlockedLoop(finish, finish.shape, workspace),
            ]
        else:
            self._loops = [_BlockedLoop(kernel, block, workspace)]
        self.workspace_size = workspace.nbytes

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        scratch = workspace._host if workspace else NO_WORKSPACE
        memories = [buffer._host for buffer in buffers]
        memories += [scratch[partial.offset :] for partial in self._partials]
        steps = [step for loop in self._loops for step in loop.steps(memories, scratch)]
        flag = None if self._unless is None else memories[self._unless].view(np.int64)

        def run(stream: Stream) -> None:
            if flag is None or not flag[0]:
                for step in steps:
                    step()

        return run


class _BlockedLoop:
    """A kernel's instructions, and its blocks shared out among threads."""

    def __init__(self, kernel: Kernel, block: Shape, workspace: Workspace) -> None:
        self._kernel, self._block = kernel, block
        starts = list(itertools.product(*map(range, [0] * len(block), kernel.shape, block)))
        self._starts_by_thread = [
            starts[share] for share in threads.shares(len(starts), threads.count())
        ]
        self._one_block = len(starts) == 1
        self._code = Instructions(kernel, block, len(self._starts_by_thread), workspace)
        used = (r for step in self._code.prologue + self._code.body for r in step.registers)
        self._registers = list(dict.fromkeys(used))

    def steps(self, memories: list[Array], workspace: Array) -> list[Job]:
        """Bind the instructions to the operands' memory, once for each block."""
        whole = {r: self._whole(r, memories, workspace) for r in self._registers}

        def bound(code: list[NumpyCall], thread: int, start: Shape) -> list[Job]:
            arrays = {r: self._part(r, array, thread, start) for r, array in whole.items()}
            return [bind(*[arrays[r] for r in registers]) for bind, registers in code]

        if self._one_block:
            return bound(self._code.body, 0, self._starts_by_thread[0][0])
        by_thread = [
            [step for start in starts for step in bound(self._code.body, thread, start)]
            for thread, starts in enumerate(self._starts_by_thread)
        ]
        prologue = bound(self._code.prologue, 0, self._starts_by_thread[0][0])
        return [*prologue, partial(threads.run_in_parallel, by_thread)]

    def _whole(self, register: Register, memories: list[Array], workspace: Array) -> Array:
        """The register's array for all blocks."""
        source = register.source
        if isinstance(source, Scratch):
            return source.within(workspace)
        if not isinstance(source, (Access, Rows)):
            return source
        operand, memory = self._kernel.operands[source.slot], memories[source.slot]
        dtype, itemsize = operand.dtype.dtype, operand.dtype.itemsize
        if isinstance(source, Rows):
            rows = operand.nbytes // itemsize // source.length
            return np.ndarray((rows, source.length), dtype, memory)
        chunks = self._kernel.reduced if register.by_chunk else 0
        shape = [
            1 if not stride else -(-extent // step) if chunks >> axis & 1 else extent
            for axis, (extent, step, stride) in enumerate(
                zip(self._kernel.shape, self._block, source.strides)
            )
        ]
        strides = [stride * itemsize for stride in source.strides]
        return np.ndarray(shape, dtype, memory, operand.origin * itemsize, strides)

    def _part(self, register: Register, whole: Array, thread: int, start: Shape) -> Array:
        """The register's array for the block at `start`."""
        if isinstance(register.source, Rows):
            return whole
        is_scratch = isinstance(register.source, Scratch)
        if is_scratch:
            whole = whole[thread if register.per_thread else 0, ...]
        if not register.axes:
            return whole.reshape(())  # NumPy's fast path for scalars
        if self._one_block:
            return whole
        chunks = self._kernel.reduced if register.by_chunk else 0
        index = []
        for axis, (at, step, extent) in enumerate(zip(start, self._block, self._kernel.shape)):
            if not register.axes >> axis & 1:
                index.append(_ALL)
            elif chunks >> axis & 1:
                index.append(slice(at // step, at // step + 1))
            else:
                index.append(slice(extent - at) if is_scratch else slice(at, at + step))
        return whole[tuple(index)]
