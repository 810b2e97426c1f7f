"""The `cublas` handle: products on cuBLASLt, and vectors on cuBLAS."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.base.errors import LibraryError
from cudnnwrap.cuda.bindings.cublas import PointerMode
from cudnnwrap.cuda.bindings.cublaslt import Epilogue
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context, scale_of
from cudnnwrap.cuda.cublas.matmul import DATA, LtMatmul, epilogue_of
from cudnnwrap.cuda.ownership import LibraryHandle, Owned
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.library.composite import CallOperation
from cudnnwrap.library.handles.cublas import Cublas
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_VECTOR_CALLS = "axpy", "scal", "dot", "nrm2"
_REDUCTION_WORKSPACE = 4 << 20


class CudaCublas(Cublas):
    epilogues = ActivationMode.IDENTITY, ActivationMode.GELU_TANH

    def __init__(
        self,
        runtime: Runtime,
        loop: Callable[[Kernel], Operation],
        context: Context,
        lt: Library,
        blas: Library,
    ) -> None:
        super().__init__(runtime, loop)
        self._context, self._lt, self._blas = context, lt, blas
        self._lt_handle = LibraryHandle.create(
            lt.cublasLtCreate, context.when_idle(lt.cublasLtDestroy)
        )

    @functools.cached_property
    def _blas_handle(self) -> Owned:
        """Made on first use, since it takes time and memory, and networks do not need it."""
        destroy = self._context.when_idle(self._blas.cublasDestroy_v2)
        return LibraryHandle.create(self._blas.cublasCreate_v2, destroy)

    def _matmul(self, problem: Matmul) -> Operation | None:
        if (epilogue := epilogue_of(problem)) is None:
            return None
        self._context.bind()
        try:
            return LtMatmul(self._runtime, self._lt, self._lt_handle, problem, epilogue)
        except LibraryError:
            if epilogue is Epilogue.DEFAULT:
                raise
            return None

    def _native(self, call: CallSpec) -> Operation | None:
        vectors = [layout for _, layout in call.operands]
        if call.name not in _VECTOR_CALLS or any(
            _step(x) < 1 or x.nbytes >= 1 << 31 for x in vectors
        ):
            return None
        self._context.bind()
        return _VectorCall(self._runtime, call, self._blas, self._blas_handle)

    def close(self) -> None:
        super().close()
        self._lt_handle.close()
        if "_blas_handle" in vars(self):
            self._blas_handle.close()


def _step(vector: TensorDescriptor) -> int:
    return vector.strides[0] if vector.ndim == 1 and vector.size > 1 else 1


class _VectorCall(CallOperation):
    method = "cuBLAS"

    def __init__(self, runtime: Runtime, call: CallSpec, blas: Library, handle: Owned) -> None:
        super().__init__(runtime, call)
        self._blas, self._handle = blas, handle
        self.workspace_size = _REDUCTION_WORKSPACE if "result" in self.operands else 0

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        blas, handle, x = self._blas, self._handle, self.operands["x"]
        data, arithmetic = DATA[x.dtype], DATA[x.dtype.widened]
        vectors = [(b.address, data, _step(d)) for b, d in zip(buffers, self.operands.values())]
        first, second, last = vectors[0], vectors[min(1, len(vectors) - 1)], vectors[-1]
        scaled = ctypes.byref(scale_of(x.dtype)(alpha)), arithmetic
        forms: dict[str, tuple[Any, ...]] = {
            "axpy": (blas.cublasAxpyEx, *scaled, *first, *last),
            "scal": (blas.cublasScalEx, *scaled, *first),
            "dot": (blas.cublasDotEx, *first, *second, *last[:2]),
            "nrm2": (blas.cublasNrm2Ex, *first, *last[:2]),
        }
        function, *arguments = forms[self.name]
        # A result stays on the device, so that the call neither blocks nor breaks a capture.
        mode = PointerMode.DEVICE if self.workspace_size else PointerMode.HOST

        def run(stream: CudaStream) -> None:
            blas.cublasSetStream_v2(handle, stream.handle)  # which resets the workspace
            if workspace and self.workspace_size:
                blas.cublasSetWorkspace_v2(handle, workspace.address, self.workspace_size)
            blas.cublasSetPointerMode_v2(handle, mode)
            function(handle, x.size, *arguments, arithmetic)

        return run
