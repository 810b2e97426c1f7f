"""The `curand` handle."""

from collections.abc import Callable

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import DataType, GeneratorType
from cudnnwrap.cuda.bindings.curand import Generator
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.ownership import Owned
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.library.handles.curand import Curand
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Event, Task


class CudaCurand(Curand):
    def __init__(self, runtime: Runtime, context: Context, library: Library) -> None:
        super().__init__(runtime)
        self._context, self._library = context, library
        self._generator: Owned | None = None
        self._last_draw: Event | None = None

    def _seed(self, seed: int, offset: int, generator: GeneratorType) -> None:
        library = self._library
        self._context.bind()
        destroy = self._context.when_idle(library.curandDestroyGenerator)
        fresh = Owned.create(library.curandCreateGenerator, destroy, Generator[generator.name])
        library.curandSetPseudoRandomGeneratorSeed(fresh, seed)
        if offset:
            library.curandSetGeneratorOffset(fresh, offset)
        self._generator = fresh

    def _drawing(
        self, name: str, output: TensorDescriptor, parameters: tuple[float, ...]
    ) -> tuple[int, Callable[[Buffer, Buffer | None], Task]]:
        double = "Double" if output.dtype is DataType.FLOAT64 else ""
        generate = getattr(self._library, f"curandGenerate{name.title().replace('_', '')}{double}")
        # Normal values come in aligned pairs; any other request goes through the workspace.
        count = output.size + (name != "uniform" and output.size % 2)
        direct = count == output.size and output.alignment >= 2 * output.dtype.itemsize

        def make_task(buffer: Buffer, workspace: Buffer | None) -> Task:
            target = buffer.address
            drawn = target if direct or workspace is None else workspace.address

            def draw(stream: CudaStream) -> None:
                if self._last_draw:  # the generator's state is on the device, and draws share it
                    stream.wait(self._last_draw)
                self._library.curandSetStream(self._generator, stream.handle)
                generate(self._generator, drawn, count, *parameters)
                self._last_draw = stream.mark()
                if drawn != target:
                    self._runtime.memory.copy(target, drawn, output.nbytes, stream)

            return draw

        return 0 if direct else count * output.dtype.itemsize, make_task

    def close(self) -> None:
        self._generator = self._last_draw = None
