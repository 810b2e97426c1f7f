"""The `cufft` handle on cuFFT, which is loaded for the first transform."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.bindings import cufft
from cudnnwrap.cuda.bindings.cufft import CufftDirection, CufftType
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.ownership import NativeObject, capture_lock
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.fft import (
    ComplexToComplex,
    ComplexToReal,
    FftCall,
    RealToComplex,
    half_spectrum,
)
from cudnnwrap.library.calls.generic_loops import generic_kernels
from cudnnwrap.library.calls.loops import KernelBuilder
from cudnnwrap.library.compound import CallOperation
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.cufft import Cufft
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.pipeline import Pipeline
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_TYPES: dict[tuple[type, DataType], CufftType] = {
    (ComplexToComplex, DataType.COMPLEX64): CufftType.C2C,
    (ComplexToComplex, DataType.COMPLEX128): CufftType.Z2Z,
    (RealToComplex, DataType.FLOAT32): CufftType.R2C,
    (RealToComplex, DataType.FLOAT64): CufftType.D2Z,
    (ComplexToReal, DataType.FLOAT32): CufftType.C2R,
    (ComplexToReal, DataType.FLOAT64): CufftType.Z2D,
}
_DENSE = None, 1, 0
"""With no enclosing extents, cuFFT ignores the stride and the distance."""


class CudaCufft(Cufft):
    def __init__(self, runtime: Runtime, kernels: Kernels, context: Context) -> None:
        super().__init__(runtime, kernels.loop)
        self._kernels, self._context = kernels, context

    @functools.cached_property
    def _library(self) -> Library:
        return Library(cufft.TABLE)

    @implements(ComplexToComplex, RealToComplex)
    def _transform(self, call: FftCall) -> Iterator[Operation]:
        yield _Transform(self._runtime, call, self._context, self._library)

    @implements(ComplexToReal)
    def _to_real(self, call: ComplexToReal) -> Iterator[Operation]:
        """C2R overwrites its input and assumes that it is Hermitian, so it gets a copy that is."""
        transform = _Transform(self._runtime, call, self._context, self._library)
        dtype = transform.inputs[0].dtype

        def write(symbols: list[Any]) -> list[Kernel]:
            return [_hermitian_part(tuple(1 if n == 1 else n for n in symbols), dtype)]

        key = ComplexToReal, call.rank, dtype
        (copy,) = generic_kernels(key, (call.batch, *call.lengths), write)
        pipeline = Pipeline(self._runtime, call, "a kernel, then cuFFT")
        pipeline.add(self._kernels.launch_generic((copy,)), "y", "copy")
        yield pipeline.add(transform, "copy", "x")


class _Transform(CallOperation):
    """Owns one plan, which uses the caller's workspace and so can run on several streams."""

    method = "cuFFT"

    def __init__(self, runtime: Runtime, call: FftCall, context: Context, library: Library) -> None:
        super().__init__(runtime, call)
        kind = _TYPES[type(call), call.x.dtype]
        self._library, self._execute = library, getattr(library, f"cufftExec{kind.name}")
        takes_direction = isinstance(call, ComplexToComplex)
        self._direction = [CufftDirection[call.direction.name]] if takes_direction else []
        plan, size = ctypes.c_int(), ctypes.c_size_t()
        lengths = (ctypes.c_longlong * call.rank)(*call.lengths)
        context.bind()
        with capture_lock():  # planning allocates and copies, and may wait for the whole device
            library.cufftCreate(plan)
            self._plan = NativeObject(plan.value, context.waiting_destructor(library.cufftDestroy))
            library.cufftSetAutoAllocation(plan, 0)
            library.cufftMakePlanMany64(
                plan, call.rank, lengths, *_DENSE, *_DENSE, kind, call.batch, size
            )
        self.workspace_size = size.value

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        arguments = [*(buffer.address for buffer in buffers), *self._direction]
        work_area = workspace.address if workspace and self.workspace_size else None

        def run(stream: CudaStream) -> None:
            plan = self._plan.value  # through the owner, so that a captured graph keeps it alive
            self._library.cufftSetStream(plan, stream.handle)
            if work_area:
                self._library.cufftSetWorkArea(plan, work_area)
            self._execute(plan, *arguments)

        return run


def _hermitian_part(signal: tuple[int, ...], dtype: DataType) -> Kernel:
    """Copies the half spectrum of a batch of signals, without what no real signal could have.

    Only where the last frequency is 0 or n / 2 does it hold both an element and its mirror image,
    which must be each other's conjugates.
    """
    layout = dense(half_spectrum(signal), dtype)
    loops = KernelBuilder({"y": layout, "copy": layout}, 1, 1.0, 0.0)
    loop = loops.over(layout)
    batch, *others, last = loop.index
    mirrored = [where(k > 0, n - k, 0) for k, n in zip(others, signal[1:])]
    y = loop.load("y")
    if others:
        mirror = apply("conj", loop.load("y", (batch, *mirrored, last)))
        hermitian = y * 0.5 + mirror * 0.5  # their sum could overflow
    else:
        hermitian = apply("_real", y).astype(dtype)
    has_mirror = apply("equal", last, 0) | apply("equal", 2 * last, signal[-1])
    loop.store("copy", where(has_mirror, hermitian, y))
    return loops.kernels()[0]
