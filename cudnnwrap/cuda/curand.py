"""The `curand` handle."""

from collections.abc import Callable, Sequence

from cudnnwrap.core.backend import Curand, RandomOperation
from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.descriptors import TensorDescriptor
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.runtime import Runtime
from cudnnwrap.core.stream import Event, Task
from cudnnwrap.cuda.bindings.curand import Generator
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context, Owned
from cudnnwrap.cuda.stream import CudaStream


class CudaCurand(Curand):
    def __init__(self, runtime: Runtime, context: Context, library: Library) -> None:
        super().__init__(runtime)
        self._context, self._library = context, library
        destroy = context.when_idle(library.curandDestroyGenerator)
        self._generator = Owned.create(
            library.curandCreateGenerator, destroy, Generator.PHILOX4_32_10
        )
        self._last_draw: Event | None = None

    def _seed(self, seed: int) -> None:
        self._context.bind()
        self._library.curandSetPseudoRandomGeneratorSeed(self._generator, seed)
        self._library.curandSetGeneratorOffset(self._generator, 0)

    def _random(
        self, distribution: str, output: TensorDescriptor, parameters: tuple[float, ...]
    ) -> Operation:
        double = "Double" if output.dtype is DataType.FLOAT64 else ""
        generate = getattr(self._library, f"curandGenerate{distribution.title()}{double}")

        def draw(address: int, count: int, stream: CudaStream) -> None:
            if self._last_draw:  # the generator's state is on the device, and draws share it
                stream.wait(self._last_draw)
            self._library.curandSetStream(self._generator, stream.handle)
            generate(self._generator, address, count, *parameters)
            self._last_draw = stream.mark()

        return _Draw(self._runtime, distribution, output, draw)

    def close(self) -> None:
        self._last_draw = None
        self._generator.close()


class _Draw(RandomOperation):
    algorithm = "philox4_32_10"

    def __init__(
        self,
        runtime: Runtime,
        distribution: str,
        output: TensorDescriptor,
        draw: Callable[[int, int, CudaStream], None],
    ) -> None:
        super().__init__(runtime, distribution, {"output": output})
        self._draw = draw
        # Normal values come in aligned pairs; any other request goes through the workspace.
        odd = distribution != "uniform" and output.size % 2
        if odd or output.alignment < 2 * output.dtype.itemsize:
            self.workspace_size = (output.size + odd) * output.dtype.itemsize

    def _task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        output, target = self.output, buffers[0].address
        if not self.workspace_size or workspace is None:
            return lambda stream: self._draw(target, output.size, stream)
        source = workspace.address

        def through_workspace(stream: CudaStream) -> None:
            self._draw(source, self.workspace_size // output.dtype.itemsize, stream)
            self.runtime.memory.copy(target, source, output.nbytes, stream)

        return through_workspace
