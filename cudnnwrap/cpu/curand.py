"""Random numbers on NumPy's generator."""

from collections.abc import Callable

import numpy as np

from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.descriptors import TensorDescriptor
from cudnnwrap.core.enums import GeneratorType
from cudnnwrap.core.handles.curand import Curand
from cudnnwrap.core.stream import Task


class CpuCurand(Curand):
    """Each generator type is another sequence of PCG64."""

    def _seed(self, seed: int, offset: int, generator: GeneratorType) -> None:
        bits = np.random.PCG64([seed, generator.value - 1]).advance(offset // 2)
        self._generator = np.random.Generator(bits)
        self._generator.random(offset % 2, np.float32)  # each takes half of a step

    def _drawing(
        self, name: str, output: TensorDescriptor, parameters: tuple[float, ...]
    ) -> tuple[int, Callable[[Buffer, Buffer | None], Task]]:
        def make_task(buffer: Buffer, workspace: Buffer | None) -> Task:
            out = buffer.host[: output.nbytes].view(output.dtype.dtype)

            def fill(stream: object) -> None:
                if name == "uniform":
                    np.subtract(1, self._generator.random(dtype=out.dtype, out=out), out=out)
                    return
                self._generator.standard_normal(dtype=out.dtype, out=out)
                np.add(np.multiply(out, parameters[1], out=out), parameters[0], out=out)
                if name == "log_normal":
                    np.exp(out, out=out)

            return fill

        return 0, make_task

    def close(self) -> None:
        """NumPy's generator holds nothing."""
