"""The `kernels` handle: renders, compiles, loads and launches."""

import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.executor import ThreadExecutor
from cudnnwrap.base.templates import Templates
from cudnnwrap.cuda import handwritten
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.cuda.codegen.launches import Launches, launch_fraction, render_launches
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.module import Module, pack
from cudnnwrap.cuda.nvrtc import Nvrtc
from cudnnwrap.cuda.raw import CudaRawKernel
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.calls.kernels import (
    ArgsortCall,
    CumsumCall,
    GenericLaunch,
    KernelLaunch,
    RecurrenceCall,
    ScatterCall,
)
from cudnnwrap.library.compound import CallOperation
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.raw import RawKernel
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.pool import padded
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task


class CudaKernels(Kernels):
    def __init__(self, runtime: Runtime, context: Context, compiler: Nvrtc) -> None:
        super().__init__(runtime)
        self._context, self._compiler = context, compiler
        self._raw = Cache[RawKernel](limit=256)
        self._templates = Cache[Templates[_CompiledSource | None]](limit=2048)
        """By the generic kernels of a launch."""
        self._compiled = weakref.WeakValueDictionary[str, _CompiledSource]()
        # NVRTC releases the interpreter lock, so a plan's kernels compile in parallel.
        self._compiling = ThreadExecutor(min(os.cpu_count() or 1, 16), "cudnnwrap-nvrtc")

    @implements(KernelLaunch)
    def _kernels(self, call: KernelLaunch) -> Iterator[Operation]:
        source, launches = render_launches(call.kernels, self._context.multiprocessors)
        yield _CudaKernel(self._runtime, call, self._code(source), launches)

    @implements(GenericLaunch)
    def _generic_kernels(self, call: GenericLaunch) -> Iterator[Operation]:
        """It yields nothing if the numbers leave no room for the pointers among the parameters."""
        generics = tuple(sized.generic for sized in call.kernels)

        def build(symbols: list[Any]) -> tuple[_CompiledSource | None, Launches]:
            unused = iter(symbols)
            kernels = [each.at([next(unused) for _ in each.atoms]) for each in generics]
            source, launches = render_launches(kernels, self._context.multiprocessors)
            return self._code(source) if launches.fit(len(call.operands)) else None, launches

        numbers = [number for sized in call.kernels for number in sized.arguments]
        code, launches = self._templates.get(generics, Templates).get(numbers, build)
        if code:
            yield _CudaKernel(self._runtime, call, code, launches)

    @implements(ScatterCall)
    def _scatter(self, call: ScatterCall) -> Iterator[Operation]:
        yield handwritten.RowScatter(self._runtime, self.raw, call)

    @implements(CumsumCall)
    def _cumsum(self, call: CumsumCall) -> Iterator[Operation]:
        yield handwritten.BlockScan(self._runtime, self.raw, call, self._context.multiprocessors)

    @implements(RecurrenceCall)
    def _recurrence(self, call: RecurrenceCall) -> Iterator[Operation]:
        yield handwritten.Recurrence(self._runtime, self.raw, call)

    @implements(ArgsortCall)
    def _argsort(self, call: ArgsortCall) -> Iterator[Operation]:
        yield handwritten.MergeSort(self._runtime, self.raw, call)

    def _code(self, source: str) -> "_CompiledSource":
        if (code := self._compiled.get(source)) is None:
            code = _CompiledSource(self._context, source, self._compile(source))
            self._compiled[source] = code
        return code

    def _compile(self, source: str) -> Future[bytes]:
        return self._compiling.submit(self._compiler.compile, source)

    def launch_fraction(self, kernel: Kernel) -> float:
        return launch_fraction(kernel, self._context.multiprocessors)

    def raw(
        self, source: str, name: str, parameters: Sequence[TensorDescriptor | DataType]
    ) -> RawKernel:
        self._runtime.check_open()
        arguments = self._runtime, self._context, self._compiler, source, name, parameters
        return self._raw.get(repr((source, name, parameters)), lambda: CudaRawKernel(*arguments))

    def close(self) -> None:
        super().close()
        self._raw.clear()
        self._templates.clear()
        self._compiling.shutdown(wait=False, cancel_futures=True)


class _CompiledSource:
    """A translation unit, which compiles in the background and is loaded at its first use."""

    def __init__(self, context: Context, source: str, image: Future[bytes]) -> None:
        self.source, self._context, self._image = source, context, image
        self._functions: dict[str, Any] = {}

    @functools.cached_property
    def module(self) -> Module:
        return Module(self._context, self._image.result())

    def function(self, name: str) -> Any:
        if name not in self._functions:
            self._functions[name] = self.module.function(name)
        return self._functions[name]


class _CudaKernel(CallOperation):
    method = "nvrtc"

    def __init__(
        self, runtime: Runtime, call: CallSpec, code: _CompiledSource, launches: Launches
    ) -> None:
        super().__init__(runtime, call)
        self._code, self.source = code, code.source
        self._functions, partial_bytes = launches.chosen()
        self._partials = []
        for nbytes in partial_bytes:
            self._partials.append(self.workspace_size)
            self.workspace_size += padded(nbytes)
        self.launches = len(self._functions)

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        addresses = [buffer.address for buffer in buffers]
        addresses += [workspace.address + offset for offset in self._partials if workspace]
        module = self._code.module
        launches = [
            (self._code.function(name), grid, pack([*addresses, *numbers]))
            for name, grid, numbers in self._functions
        ]

        def launch(stream: CudaStream) -> None:
            for function, grid, arguments in launches:
                module.launch(function, grid, (THREADS, 1, 1), 0, arguments, stream)

        return launch
