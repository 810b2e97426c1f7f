"""The `curand` handle, on the host's generator."""

from collections.abc import Callable

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import GeneratorType
from cudnnwrap.library.handles.curand import Curand
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.stream import Task


class CpuCurand(Curand):
    def _seed(self, seed: int, offset: int, generator: GeneratorType) -> None:
        """The host's generator is the only one."""

    def _drawing(
        self, name: str, output: TensorDescriptor, parameters: tuple[float, ...]
    ) -> tuple[int, Callable[[Buffer, Buffer | None], Task]]:
        def make_task(buffer: Buffer, workspace: Buffer | None) -> Task:
            out = buffer.host[: output.nbytes].view(output.dtype.dtype)
            return lambda stream: getattr(self._host, name)(out, *parameters)

        return 0, make_task

    def close(self) -> None:
        """NumPy's generator holds nothing."""
