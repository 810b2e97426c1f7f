"""The `kernels` handle: renders, compiles, loads and launches."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.executor import ThreadExecutor
from cudnnwrap.cuda import handwritten
from cudnnwrap.cuda.codegen.geometry import THREADS, Geometry
from cudnnwrap.cuda.codegen.source import render, render_side_by_side, translation_unit
from cudnnwrap.cuda.codegen.statements import shared_bytes
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.module import Module, pack
from cudnnwrap.cuda.nvrtc import Nvrtc
from cudnnwrap.cuda.raw import CudaRawKernel
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.kernels import CumsumCall, KernelLaunch, ScatterCall
from cudnnwrap.library.compound import CallOperation
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.raw import RawKernel
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.pool import padded
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_MOST_POINTERS = 500  # every GPU takes 4,096 bytes of parameters
_MOST_SHARED_BYTES = 24 << 10  # with more, fewer blocks of each kernel would run at once
_MOST_BLOCKS = 1 << 30  # well within a grid's first axis


class CudaKernels(Kernels):
    def __init__(self, runtime: Runtime, context: Context, compiler: Nvrtc) -> None:
        super().__init__(runtime)
        self._context, self._compiler = context, compiler
        self._raw = Cache[RawKernel](limit=256)
        # NVRTC releases the interpreter lock, so a plan's kernels compile in parallel.
        self._compiling = ThreadExecutor(min(os.cpu_count() or 1, 16), "cudnnwrap-nvrtc")

    @implements(KernelLaunch)
    def _kernels(self, call: KernelLaunch) -> Iterator[Operation]:
        yield _CudaKernel(self._runtime, call, self._context, self._compile)

    @implements(ScatterCall)
    def _scatter(self, call: ScatterCall) -> Iterator[Operation]:
        yield handwritten.scatter(self._runtime, self.raw, call.kind, call.operands)

    @implements(CumsumCall)
    def _cumsum(self, call: CumsumCall) -> Iterator[Operation]:
        yield handwritten.cumsum(self.raw, call.x)

    def _compile(self, source: str) -> Future[bytes]:
        return self._compiling.submit(self._compiler.compile, source)

    def launch_fraction(self, kernel: Kernel) -> float:
        geometry = Geometry.of(kernel, self._context.multiprocessors)
        if geometry.chunks > 1 or not kernel.outputs:
            return 1
        return max(
            len(kernel.operands) / _MOST_POINTERS,
            shared_bytes(kernel, geometry) / _MOST_SHARED_BYTES,
            geometry.grid[0] / _MOST_BLOCKS,
        )

    def raw(
        self, source: str, name: str, parameters: Sequence[TensorDescriptor | DataType]
    ) -> RawKernel:
        self._runtime.check_open()
        arguments = self._runtime, self._context, self._compiler, source, name, parameters
        return self._raw.get(repr((source, name, parameters)), lambda: CudaRawKernel(*arguments))

    def close(self) -> None:
        super().close()
        self._raw.clear()
        self._compiling.shutdown(wait=False, cancel_futures=True)


def _launches(kernel: Kernel, multiprocessors: int) -> list[tuple[Kernel, Geometry]]:
    """One launch, or two for a split reduction: the second combines the partial results."""
    geometry = Geometry.of(kernel, multiprocessors)
    if geometry.chunks == 1:
        return [(kernel, geometry)]
    cut = geometry.reduced[0][0]
    chunks = tuple(geometry.chunks if axis == cut else 1 for axis in range(len(kernel.shape)))
    first, finish = kernel.in_chunks(chunks)
    return [(first, geometry), (finish, dataclasses.replace(Geometry.of(finish, 1), chunks=1))]


class _CudaKernel(CallOperation):
    method = "nvrtc"

    def __init__(
        self,
        runtime: Runtime,
        call: KernelLaunch,
        context: Context,
        compile: Callable[[str], Future[bytes]],
    ) -> None:
        super().__init__(runtime, call)
        kernels = call.kernels
        launches = [each for x in kernels for each in _launches(x, context.multiprocessors)]
        self._partials = []
        for partial in launches[0][0].operands[len(kernels[0].operands) :]:
            self._partials.append(self.workspace_size)
            self.workspace_size += padded(partial.nbytes)
        if len(kernels) > 1:
            grids = {"loops": (sum(geometry.grid[0] for _, geometry in launches), 1, 1)}
            functions = [render_side_by_side(launches, "loops")]
        else:
            grids = {name: each[1].grid for name, each in zip(["loop", "finish"], launches)}
            functions = [render(*launch, name) for launch, name in zip(launches, grids)]
        self.source = translation_unit(kernels, functions)
        self._context, self._grids, self._image = context, grids, compile(self.source)
        self.launches = len(grids)

    @functools.cached_property
    def _loaded(self) -> tuple[Module, list[tuple[Any, Sequence[int]]]]:
        """The module, and each function with its grid. The first use waits for the compiler."""
        module = Module(self._context, self._image.result())
        return module, [(module.function(name), grid) for name, grid in self._grids.items()]

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        addresses = [buffer.address for buffer in buffers]
        addresses += [workspace.address + offset for offset in self._partials if workspace]
        arguments, (module, launches) = pack(addresses), self._loaded

        def launch(stream: CudaStream) -> None:
            for function, grid in launches:
                module.launch(function, grid, (THREADS, 1, 1), 0, arguments, stream)

        return launch
