"""What a backend offers: the one interface between it and the levels above."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from cudnnwrap.base.enums import DataType
from cudnnwrap.library.handles.communicator import Communicator
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.runtime import Runtime

if TYPE_CHECKING:  # a backend imports these when it opens, so `import cudnnwrap` need not
    from cudnnwrap.library.handles.cublas import Cublas
    from cudnnwrap.library.handles.cudnn.handle import Cudnn
    from cudnnwrap.library.handles.cufft import Cufft
    from cudnnwrap.library.handles.curand import Curand
    from cudnnwrap.library.handles.kernels import Kernels


@dataclass(frozen=True)
class Info:
    """What a device is and can do, as `h.info` gives it. Test these rather than a device's name.

    Attributes:
        device: "cpu" or "cuda:N".
        name: the GPU's name, or the CPU backend's libraries and threads.
        asynchronous: calls return before their work is done, so a bad index is reported only at
            the next read.
        fast_bfloat16: the device computes in bfloat16 itself.
        cuda_c: `h.kernels.raw` can run CUDA C.
        cheap_arithmetic: computing a value again costs less than storing and loading it.
        cheap_functions: the same holds for functions such as exp, which then give the same bits in
            every kernel.
        parallel_scans: a cumsum shares a long line among threads, and adds it up in parts.
        tensor_cores: the types whose convolutions run on tensor cores, and so gain from padded
            channels.
        branches: independent work in a captured graph can run at the same time.
        versions: the version of each library, by its name.
        paths: where each library was loaded from, by its name.

    Example:
        >>> info = cw.current_handler().info
        >>> info.device, info.cuda_c
        ('cpu', False)
    """

    device: str
    name: str
    asynchronous: bool
    fast_bfloat16: bool
    cuda_c: bool
    cheap_arithmetic: bool
    cheap_functions: bool
    parallel_scans: bool
    tensor_cores: frozenset[DataType]
    branches: bool
    versions: Mapping[str, str]
    paths: Mapping[str, str]


class Tuner(Protocol):
    """Finds the fastest form of an operation that will run often."""

    def fastest(self, operation: Operation) -> Operation: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Backend:
    info: Info
    runtime: Runtime
    cudnn: "Cudnn"
    cublas: "Cublas"
    cufft: "Cufft"
    curand: "Curand"
    kernels: "Kernels"
    communicator: Communicator
    tuner: Tuner | None = None
    """None where the first algorithm is to be used."""

    def close(self) -> None:
        try:
            self.runtime.close()
        finally:
            libraries = self.cudnn, self.cublas, self.cufft, self.curand
            for handle in (*libraries, self.kernels, self.communicator):
                handle.close()
            if self.tuner:
                self.tuner.close()
