"""The `cudnn` handle of the NumPy backend."""

from collections.abc import Iterator

from cudnnwrap.core.calls.convolution import Convolution, Wishes
from cudnnwrap.core.handles.cudnn import Cudnn
from cudnnwrap.core.operation import Operation
from cudnnwrap.cpu.convolution import CpuConvolution


class CpuCudnn(Cudnn):
    def _convolutions(self, problem: Convolution, wishes: Wishes) -> Iterator[Operation]:
        for frugal in () if problem.activation else (False, True):
            yield CpuConvolution(self._runtime, problem, frugal)
