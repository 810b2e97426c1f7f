"""The `cudnn` handle of the NumPy backend."""

from collections.abc import Callable, Iterator

from cudnnwrap.core.calls.convolution import Convolution, Wishes
from cudnnwrap.core.handles.cudnn import Cudnn
from cudnnwrap.core.kernel import Kernel
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.runtime import Runtime
from cudnnwrap.cpu.compiling import Compiling
from cudnnwrap.cpu.convolution import CpuConvolution
from cudnnwrap.cpu.native.products import NativeConvolution
from cudnnwrap.cpu.native.winograd import Winograd, best_side

_WORTH_COMPILING = 1 << 20
"""In multiplications."""


class CpuCudnn(Cudnn):
    def __init__(
        self, runtime: Runtime, loop: Callable[[Kernel], Operation], compiling: Compiling
    ) -> None:
        super().__init__(runtime, loop)
        self._compiling = compiling

    def _convolutions(self, problem: Convolution, wishes: Wishes) -> Iterator[Operation]:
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
            lambda: next(wishes.among([NativeConvolution(runtime, problem)]), None),
        )
        yield CpuConvolution(runtime, problem, True)
