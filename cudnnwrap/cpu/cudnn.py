"""The `cudnn` handle of the NumPy backend."""

from cudnnwrap.core.backend import Cudnn
from cudnnwrap.core.convolution import Convolution
from cudnnwrap.core.operation import Operation
from cudnnwrap.cpu.convolution import CpuConvolution


class CpuCudnn(Cudnn):
    def _convolution(self, problem: Convolution) -> Operation:
        return CpuConvolution(self._runtime, problem)
