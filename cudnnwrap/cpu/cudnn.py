"""The `cudnn` handle of the NumPy backend."""

from collections.abc import Callable, Iterator

from cudnnwrap.cpu.compiling import Compiling
from cudnnwrap.cpu.llvm.products import NativeConvolution
from cudnnwrap.cpu.llvm.winograd import Winograd, best_side
from cudnnwrap.cpu.numpy.convolution import CpuConvolution
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.convolution import AlgorithmRequest, Convolution
from cudnnwrap.library.handles.cudnn import Cudnn
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.runtime import Runtime

_WORTH_COMPILING = 1 << 20
"""In multiplications."""


class CpuCudnn(Cudnn):
    def __init__(
        self, runtime: Runtime, loop: Callable[[Kernel], Operation], compiling: Compiling
    ) -> None:
        super().__init__(runtime, loop)
        self._compiling = compiling

    def _convolutions(self, problem: Convolution, request: AlgorithmRequest) -> Iterator[Operation]:
        if problem.activation:
            return
        runtime, work = self._runtime, problem.y.size * problem.w.size // problem.w.shape[0]
        if self._compiling.available and work >= _WORTH_COMPILING:
            if side := best_side(problem):
                yield Winograd(runtime, problem, side)
            yield NativeConvolution(runtime, problem)
        yield self._compiling.choose(
            False,
            lambda: CpuConvolution(runtime, problem, False),
            lambda: next(request.among([NativeConvolution(runtime, problem)]), None),
        )
        yield CpuConvolution(runtime, problem, True)
