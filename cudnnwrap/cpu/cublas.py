"""The `cublas` handle of the CPU: products on NumPy's BLAS, or compiled."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.compiling import TieredCompiler
from cudnnwrap.cpu.fused_products import beats_blas, is_worth_compiling
from cudnnwrap.cpu.llvm.products import NativeMatmul
from cudnnwrap.cpu.operation import BlasOperation
from cudnnwrap.cpu.threads import Job
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.library.calls.vectors import Dot
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.cublas import Cublas
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.runtime import Runtime

_TOO_SMALL_FOR_BLAS_THREADS = 1 << 18
"""Up to this many multiplications BLAS starts no threads, so it needs no limit on them."""
_LONG_DOT = 1 << 18
_WORTH_A_THREAD = 1 << 22
"""The multiplications that repay waking one more thread."""


class CpuCublas(Cublas):
    _quick_to_prepare = (Matmul,)

    def __init__(
        self,
        runtime: Runtime,
        prepare_kernel: Callable[[Kernel], Operation],
        compiler: TieredCompiler,
    ) -> None:
        super().__init__(runtime, prepare_kernel)
        self._compiler = compiler

    @implements(Matmul)
    def _matmul(self, call: Matmul) -> Iterator[Operation]:
        if call.bias or call.activation:
            return
        yield self._compiler.choose(
            is_worth_compiling(call),
            lambda: _BlasMatmul(self._runtime, call.name, call.operands),
            lambda: NativeMatmul(self._runtime, call) if beats_blas(call) else None,
        )
        yield _BlasMatmul(self._runtime, call.name, call.operands)  # it needs less workspace

    @implements(Dot)
    def _dot(self, call: Dot) -> Iterator[Operation]:
        """BLAS has one thread here, so a long one is left to the compiled loops."""
        if call.x.ndim == 1 and not (self._compiler.available and call.x.size >= _LONG_DOT):
            yield _BlasDot(self._runtime, call.name, call.operands)


class _BlasDot(BlasOperation):
    method = "dot"
    default_beta = None

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        return [
            partial(threads.run_in_parallel, [[partial(np.matmul, *arrays[:2], out=arrays[2])]])
        ]


class _BlasMatmul(BlasOperation):
    method = "gemm"

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        a, b, c = arrays
        work = c.size * a.shape[-1]
        if work <= _TOO_SMALL_FOR_BLAS_THREADS:
            return [partial(np.matmul, a, b, out=c)]
        count = min(threads.count(), work // _WORTH_A_THREAD)
        rows, columns = c.shape[-2:]
        if rows >= columns:
            parts = [(a[..., s, :], b, c[..., s, :]) for s in threads.shares(rows, count)]
        else:
            parts = [(a, b[..., s], c[..., s]) for s in threads.shares(columns, count)]
        products = [[partial(np.matmul, x, y, out=out)] for x, y, out in parts]
        return [partial(threads.run_in_parallel, products)]
