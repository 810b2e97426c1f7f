"""The seam: what a backend offers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from cudnnwrap.base.enums import DataType
from cudnnwrap.library.handles.communicator import Communicator
from cudnnwrap.library.handles.cublas import Cublas
from cudnnwrap.library.handles.cudnn import Cudnn
from cudnnwrap.library.handles.curand import Curand
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.runtime import Runtime


@dataclass(frozen=True)
class Info:
    """What a device is and can do. Higher floors test these, never a backend's name."""

    device: str
    name: str
    asynchronous: bool
    """Calls return before their work is done, so a bad index is seen only at the next read."""
    fast_bfloat16: bool
    cuda_c: bool
    """`h.kernels.raw` can run CUDA C."""
    cheap_arithmetic: bool
    """Computing a value again costs less than storing and loading it."""
    cheap_functions: bool
    """The same of exp and its kin, which then give the same bits in every kernel."""
    tensor_cores: frozenset[DataType]
    """The types whose convolutions run on them, and so want their channels padded."""
    branches: bool
    """Independent work in a graph can run at the same time."""
    versions: Mapping[str, str]
    paths: Mapping[str, str]


class Chooser(Protocol):
    """Knows a better way to do an operation that will run often."""

    def fastest(self, operation: Operation) -> Operation: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Backend:
    info: Info
    runtime: Runtime
    cudnn: Cudnn
    cublas: Cublas
    curand: Curand
    kernels: Kernels
    communicator: Communicator
    tuner: Chooser | None = None
    """None where the first algorithm is to be used."""

    def close(self) -> None:
        try:
            self.runtime.close()
        finally:
            for handle in (self.cudnn, self.cublas, self.curand, self.kernels, self.communicator):
                handle.close()
            if self.tuner:
                self.tuner.close()
