"""Random numbers on NumPy's generator."""

import math
from collections.abc import Callable

import numpy as np

from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.descriptors import Array, TensorDescriptor
from cudnnwrap.core.enums import GeneratorType
from cudnnwrap.core.handles.curand import Curand
from cudnnwrap.core.stream import Task

_BLOCK = 1 << 15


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
                for start in range(0, len(out), _BLOCK):
                    self._normal(out[start : start + _BLOCK])
                np.add(np.multiply(out, parameters[1], out=out), parameters[0], out=out)
                if name == "log_normal":
                    np.exp(out, out=out)

            return fill

        return 0, make_task

    def _normal(self, out: Array) -> None:
        """By Box and Muller, which in float32 is three times as fast as NumPy's own way."""
        if out.dtype != np.float32:
            self._generator.standard_normal(out=out)
            return
        radius, angle = self._generator.random((2, -(-len(out) // 2)), np.float32)
        radius, angle, half = np.sqrt(-2 * np.log(1 - radius)), angle * math.tau, len(out) // 2
        np.multiply(radius, np.cos(angle), out=out[half:])
        np.multiply(radius[:half], np.sin(angle[:half]), out=out[:half])

    def close(self) -> None:
        """NumPy's generator holds nothing."""
