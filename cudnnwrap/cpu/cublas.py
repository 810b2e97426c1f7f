"""Matrix products on NumPy's BLAS."""

from collections.abc import Callable
from functools import partial

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.compiling import Compiling
from cudnnwrap.cpu.llvm.products import NativeMatmul
from cudnnwrap.cpu.operation import BlasOperation
from cudnnwrap.cpu.threads import Job
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.library.handles.cublas import Cublas
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.runtime import Runtime

_TOO_SMALL_FOR_BLAS_THREADS = 1 << 18
_WORTH_A_THREAD = 1 << 22
_WORTH_COMPILING = 1 << 22
"""All in multiplications."""


class CpuCublas(Cublas):
    def __init__(
        self, runtime: Runtime, loop: Callable[[Kernel], Operation], compiling: Compiling
    ) -> None:
        super().__init__(runtime, loop)
        self._compiling = compiling

    def _matmul(self, problem: Matmul) -> Operation | None:
        if problem.bias or problem.activation:
            return None
        # With a vector, packing would cost as much as the product, and BLAS does without.
        rows, columns = problem.c.shape[-2:]
        packs = min(rows, columns) >= 4 or problem.b.size + problem.a.size < 1 << 14
        return self._compiling.choose(
            problem.c.size * problem.a.shape[-1] >= _WORTH_COMPILING,
            lambda: _Matmul(self._runtime, "matmul", problem.operands),
            lambda: NativeMatmul(self._runtime, problem) if packs else None,
        )

    def _native(self, call: CallSpec) -> Operation | None:
        if call.name == "dot" and call["x"].ndim == 1:
            product = _Dot(self._runtime, call.name, dict(call.operands))
            product.default_beta = None
            return product
        return None


class _Dot(BlasOperation):
    method = "dot"

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        return [
            partial(threads.launch_together, [[partial(np.matmul, *arrays[:2], out=arrays[2])]])
        ]


class _Matmul(BlasOperation):
    method = "gemm"

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        a, b, c = arrays
        work = c.size * a.shape[-1]
        if work <= _TOO_SMALL_FOR_BLAS_THREADS:
            return [partial(np.matmul, a, b, out=c)]
        lanes = min(threads.count(), work // _WORTH_A_THREAD)
        rows, columns = c.shape[-2:]
        if rows >= columns:
            parts = [(a[..., s, :], b, c[..., s, :]) for s in threads.shares(rows, lanes)]
        else:
            parts = [(a, b[..., s], c[..., s]) for s in threads.shares(columns, lanes)]
        products = [[partial(np.matmul, x, y, out=out)] for x, y, out in parts]
        return [partial(threads.launch_together, products)]
