"""Random numbers on NumPy's generator."""

from collections.abc import Sequence

import numpy as np

from cudnnwrap.core.backend import Curand, RandomOperation
from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.descriptors import Array, TensorDescriptor
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.stream import Task


class CpuCurand(Curand):
    def _seed(self, seed: int) -> None:
        self.generator = np.random.Generator(np.random.PCG64(seed))

    def _random(
        self, distribution: str, output: TensorDescriptor, parameters: tuple[float, ...]
    ) -> Operation:
        operation = _Draw(self._runtime, distribution, {"output": output})
        operation.handle, operation.parameters = self, parameters
        return operation


class _Draw(RandomOperation):
    algorithm = "pcg64"
    handle: CpuCurand
    parameters: tuple[float, ...]

    def _task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        out = buffers[0].host[: self.output.nbytes].view(self.output.dtype.dtype)
        return lambda stream: self._fill(out)

    def _fill(self, out: Array) -> None:
        generator = self.handle.generator
        if self.name == "uniform":
            generator.random(dtype=out.dtype, out=out)
            np.subtract(1, out, out=out)  # cuRAND's range
        else:
            mean, std = self.parameters
            generator.standard_normal(dtype=out.dtype, out=out)
            out *= std
            out += mean
