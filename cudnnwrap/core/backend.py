"""The seam: what a backend offers. Arguments are checked here, once for all backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from cudnnwrap.core.arguments import integer, number
from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.cache import Cache
from cudnnwrap.core.convolution import Convolution, ConvolutionDescriptor, Direction
from cudnnwrap.core.descriptors import TensorDescriptor, require_descriptor
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import ArgumentError, ArgumentTypeError
from cudnnwrap.core.kernel import Kernel
from cudnnwrap.core.matmul import Matmul
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.runtime import Runtime


@dataclass(frozen=True)
class Info:
    """What a device is and can do. Higher floors test these, never a backend's name."""

    device: str
    name: str
    asynchronous: bool
    """Calls return before their work is done, so a bad index is seen only at the next read."""
    fast_bfloat16: bool
    cheap_arithmetic: bool
    """Computing a value again costs less than storing and loading it."""
    versions: Mapping[str, str]
    paths: Mapping[str, str]


class Handle:
    """Prepares the operations of one library, and keeps the recent ones."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._prepared = Cache[Operation](limit=1024)

    def _prepare(self, problem: Hashable, make: Callable[[], Operation]) -> Operation:
        with self._runtime.lock:
            self._runtime.check_open()
            return self._prepared.get(problem, make)

    def close(self) -> None:
        self._prepared.clear()


class Cudnn(Handle, ABC):
    """`h.cudnn`. All three convolutions are described by the forward one's x and w.

    `y` lies like `x` unless it is given.
    """

    def convolution_forward(
        self,
        conv: ConvolutionDescriptor,
        x: TensorDescriptor,
        w: TensorDescriptor,
        y: TensorDescriptor | None = None,
    ) -> Operation:
        """Called with the buffers (x, w, y)."""
        return self.convolution(Convolution.checked(Direction.FORWARD, conv, x, w, y))

    def convolution_backward_data(
        self,
        conv: ConvolutionDescriptor,
        x: TensorDescriptor,
        w: TensorDescriptor,
        y: TensorDescriptor | None = None,
    ) -> Operation:
        """Called with the buffers (dy, w, dx)."""
        return self.convolution(Convolution.checked(Direction.BACKWARD_DATA, conv, x, w, y))

    def convolution_backward_filter(
        self,
        conv: ConvolutionDescriptor,
        x: TensorDescriptor,
        w: TensorDescriptor,
        y: TensorDescriptor | None = None,
    ) -> Operation:
        """Called with the buffers (x, dy, dw)."""
        return self.convolution(Convolution.checked(Direction.BACKWARD_FILTER, conv, x, w, y))

    def convolution(self, problem: Convolution) -> Operation:
        return self._prepare(problem, lambda: self._convolution(problem))

    @abstractmethod
    def _convolution(self, problem: Convolution) -> Operation: ...


class Cublas(Handle, ABC):
    """`h.cublas`."""

    def matmul(self, a: TensorDescriptor, b: TensorDescriptor) -> Operation:
        """Called with the buffers (a, b, c) for the row-major c = a @ b.

        Either may be a batch of matrices, or be transposed with `descriptor.transpose()`.
        """
        problem = Matmul.checked(a, b)
        return self._prepare(problem, lambda: self._matmul(problem))

    @abstractmethod
    def _matmul(self, problem: Matmul) -> Operation: ...


class Curand(Handle, ABC):
    """`h.curand`. Its operations are called with the one buffer that they fill."""

    def seed(self, seed: int) -> None:
        """Start the sequence of `seed` from its beginning."""
        with self._runtime.lock:
            self._runtime.check_open()
            self._seed(integer(seed, "seed", least=0, below=1 << 63))

    def uniform(self, output: TensorDescriptor) -> Operation:
        """Values in (0, 1]."""
        return self._random("uniform", _fillable(output), ())

    def normal(self, output: TensorDescriptor, mean: float = 0.0, std: float = 1.0) -> Operation:
        parameters = number(mean, "mean"), number(std, "std", least=0)
        return self._random("normal", _fillable(output), parameters)

    @abstractmethod
    def _seed(self, seed: int) -> None: ...

    @abstractmethod
    def _random(
        self, distribution: str, output: TensorDescriptor, parameters: tuple[float, ...]
    ) -> Operation: ...


class RandomOperation(Operation):
    """A draw. It cannot be captured, since a graph would freeze the generator's offset."""

    scalable = False

    def __call__(self, *buffers: Buffer, **options: object) -> None:
        self.runtime.check_not_capturing("drawing from h.curand")
        super().__call__(*buffers, **options)  # type: ignore[arg-type]


def _fillable(output: TensorDescriptor) -> TensorDescriptor:
    if require_descriptor(output, "output").dtype not in (DataType.FLOAT32, DataType.FLOAT64):
        raise ArgumentTypeError(f"h.curand draws float32 or float64; got {output.dtype}")
    if not output.is_dense:
        raise ArgumentError(f"h.curand fills a layout with no gaps or overlaps; got {output}")
    return output


class Kernels(Handle, ABC):
    """`h.kernels`: loops that are generated at run time."""

    def loop(self, kernel: Kernel) -> Operation:
        """Called with one buffer for each of the kernel's operands."""
        return self._prepare(kernel, lambda: self._loop(kernel))

    @abstractmethod
    def _loop(self, kernel: Kernel) -> Operation: ...


class KernelOperation(Operation):
    scalable = False

    def __init__(self, runtime: Runtime, kernel: Kernel) -> None:
        operands = {f"operand {slot}": d for slot, d in enumerate(kernel.operands)}
        super().__init__(runtime, "kernel", operands, kernel.outputs)


@dataclass(frozen=True)
class Backend:
    info: Info
    runtime: Runtime
    cudnn: Cudnn
    cublas: Cublas
    curand: Curand
    kernels: Kernels

    def close(self) -> None:
        try:
            self.runtime.close()
        finally:
            for handle in (self.cudnn, self.cublas, self.curand, self.kernels):
                handle.close()
