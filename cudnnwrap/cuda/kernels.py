"""The `kernels` handle: renders, compiles, loads and launches."""

import ctypes
import dataclasses
from collections.abc import Sequence

from cudnnwrap.core.backend import KernelOperation, Kernels
from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.kernel import Kernel
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.pool import GRAIN
from cudnnwrap.core.runtime import Runtime
from cudnnwrap.core.stream import Task
from cudnnwrap.cuda.context import Context, Owned
from cudnnwrap.cuda.geometry import THREADS, Geometry
from cudnnwrap.cuda.nvrtc import Compiler
from cudnnwrap.cuda.source import render, translation_unit
from cudnnwrap.cuda.stream import CudaStream


class CudaKernels(Kernels):
    def __init__(self, runtime: Runtime, context: Context, compiler: Compiler) -> None:
        super().__init__(runtime)
        self._context, self._compiler = context, compiler

    def _loop(self, kernel: Kernel) -> Operation:
        return _CudaKernel(self._runtime, self._context, self._compiler, kernel)


def _launches(kernel: Kernel, multiprocessors: int) -> list[tuple[Kernel, Geometry]]:
    geometry = Geometry.of(kernel, multiprocessors)
    if geometry.pieces == 1:
        return [(kernel, geometry)]
    cut = geometry.reduced[0][0]
    pieces = tuple(geometry.pieces if axis == cut else 1 for axis in range(len(kernel.shape)))
    first, finish = kernel.in_pieces(pieces)
    return [(first, geometry), (finish, dataclasses.replace(Geometry.of(finish, 1), pieces=1))]


class _CudaKernel(KernelOperation):
    algorithm = "nvrtc"

    def __init__(
        self, runtime: Runtime, context: Context, compiler: Compiler, kernel: Kernel
    ) -> None:
        super().__init__(runtime, kernel)
        launches = _launches(kernel, context.multiprocessors)
        self._partials = []
        for partial in launches[0][0].operands[len(kernel.operands) :]:
            self._partials.append(self.workspace_size)
            self.workspace_size += -(-partial.nbytes // GRAIN) * GRAIN
        names = ["loop", "finish"][: len(launches)]
        functions = [render(*launch, name) for launch, name in zip(launches, names)]
        self.source = translation_unit(kernel, functions)
        image, self._cu = compiler.compile(self.source), context.driver
        context.bind()
        unload = context.when_idle(self._cu.cuModuleUnload)
        self._module = Owned(self._cu.cuModuleLoadData(image), unload)
        self._functions = [
            (self._cu.cuModuleGetFunction(self._module.value, name.encode()), geometry.grid)
            for name, (_, geometry) in zip(names, launches)
        ]

    def _task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        addresses = [buffer.address for buffer in buffers]
        addresses += [workspace.address + offset for offset in self._partials if workspace]
        count = len(addresses)
        # cuLaunchKernel takes an array of pointers to the values, which here follow it.
        packed = (ctypes.c_uint64 * (2 * count))()
        first_value = ctypes.addressof(packed) + 8 * count
        packed[:] = [*range(first_value, first_value + 8 * count, 8), *addresses]

        def launch(stream: CudaStream) -> None:
            for function, grid in self._functions:
                self._cu.cuLaunchKernel(
                    function, *grid, THREADS, 1, 1, 0, stream.handle, ctypes.addressof(packed), 0
                )

        return launch
