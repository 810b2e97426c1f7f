"""`h.curand`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from cudnnwrap.base.arguments import Ints, integer, integers, number
from cudnnwrap.base.descriptors import Array, TensorDescriptor, require_dense
from cudnnwrap.base.enums import GeneratorType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError
from cudnnwrap.library.host_random import HostGenerator
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_LARGEST = 1e38


class Curand(ABC):
    """Each distribution is a prepared operation, called with the one buffer that it fills.

    It fills float32 or float64, any count. The backends draw different values from one seed.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def seed(
        self, seed: int, offset: int = 0, generator: GeneratorType = GeneratorType.PHILOX4_32_10
    ) -> None:
        """Start the sequence of a generator and seed, `offset` uniform float32 values into it."""
        seed, offset = integer(seed, "seed", 0, 1 << 63), integer(offset, "offset", 0, 1 << 63)
        twister = GeneratorType.require(generator, "generator").name.startswith("MT")
        if twister and offset:
            raise ArgumentError(f"{generator!r} cannot skip ahead, so it takes no offset")
        with self._runtime.lock:
            self._runtime.check_open()
            self._seed(seed, offset, generator)
            self._host = HostGenerator(seed, offset, generator)

    def array(self, shape: Ints, normal: bool = False) -> Array:
        """A float32 NumPy array that is drawn on the host, so one seed gives it on every device.

        Args:
            shape: of the array.
            normal: standard normal values, rather than uniform ones in (0, 1].
        """
        values = np.empty(integers(shape, "shape", least=1), np.float32)
        with self._runtime.lock:
            self._runtime.check_open()
            (self._host.normal if normal else self._host.uniform)(values.reshape(-1))
        return values

    def uniform(self, output: TensorDescriptor) -> Operation:
        """Values in (0, 1]."""
        return self._distribution("uniform", output)

    def normal(self, output: TensorDescriptor, mean: float = 0.0, std: float = 1.0) -> Operation:
        return self._distribution("normal", output, *_moments(mean, std))

    def log_normal(
        self, output: TensorDescriptor, mean: float = 0.0, std: float = 1.0
    ) -> Operation:
        """Values whose logarithms are normal, with this mean and deviation."""
        return self._distribution("log_normal", output, *_moments(mean, std))

    def _distribution(self, name: str, output: TensorDescriptor, *parameters: float) -> Operation:
        self._runtime.check_open()
        if require_dense(name, output=output).is_half:
            raise ArgumentTypeError(f"h.curand draws float32 or float64; got {output.dtype}")
        return Draw(self._runtime, name, output, *self._drawing(name, output, parameters))

    @abstractmethod
    def _seed(self, seed: int, offset: int, generator: GeneratorType) -> None: ...

    @abstractmethod
    def _drawing(
        self, name: str, output: TensorDescriptor, parameters: tuple[float, ...]
    ) -> tuple[int, Callable[[Buffer, Buffer | None], Task]]:
        """The size of the workspace, and what makes the task from the buffer and the workspace."""

    @abstractmethod
    def close(self) -> None: ...


def _moments(mean: float, std: float) -> tuple[float, float]:
    return number(mean, "mean", -_LARGEST, _LARGEST), number(std, "std", 0, _LARGEST)


class Draw(Operation):
    """It cannot be captured, since a graph would freeze the generator's offset."""

    default_beta, capturable, method = None, False, "the handle's generator"

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        output: TensorDescriptor,
        workspace_size: int,
        make_task: Callable[[Buffer, Buffer | None], Task],
    ) -> None:
        super().__init__(runtime, name, {"output": output})
        self.workspace_size, self._make_task = workspace_size, make_task

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        return self._make_task(buffers[0], workspace)
