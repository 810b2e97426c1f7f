"""What the calls of cuDNN's legacy API share: descriptors, and the call of one function."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

from cudnnwrap.base.descriptors import ALIGNMENT, TensorDescriptor, dense
from cudnnwrap.base.enums import (
    DataType,
)
from cudnnwrap.cuda.bindings import cudnn_adv
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import scalar_ctype
from cudnnwrap.cuda.cudnn.descriptor import DATA_TYPES
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.compound import CallOperation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_TYPES = DataType.FLOAT16, DataType.FLOAT32, DataType.FLOAT64


def supported(*layouts: TensorDescriptor) -> bool:
    """Whether the legacy API takes these types, sizes and alignments."""
    return all(
        x.dtype in _TYPES and x.nbytes < x.dtype.itemsize << 31 and x.alignment == ALIGNMENT
        for x in layouts
    )


def ints(values: Sequence[int]) -> Any:
    return (ctypes.c_int * len(values))(*values)


def forward_arguments(x: NativeObject, y: NativeObject) -> list[Any]:
    """The last arguments of most forward functions, given the descriptors of x and y."""
    return ["alpha", x, "x", "beta", y, "y"]


class LegacyBase:
    """The base of their implementations. `core` has the functions that all of cuDNN shares."""

    _most_samples = 65535
    """Batch norm, LRN and the spatial transformer put the batch on a launch's second or third axis,
    which holds no more."""

    def __init__(self, runtime: Runtime, core: Library, handle: NativeObject) -> None:
        self.runtime, self.core, self.handle = runtime, core, handle

    def _descriptor(self, kind: str, library: Library | None = None) -> NativeObject:
        library = library or self.core
        create = getattr(library, f"cudnnCreate{kind}Descriptor")
        return NativeObject.create(create, getattr(library, f"cudnnDestroy{kind}Descriptor"))

    def _tensor(self, layout: TensorDescriptor, least_axes: int = 4) -> NativeObject:
        """Describe a layout, with axes of one element added if it has too few."""
        tensor, ones = self._descriptor("Tensor"), (1,) * (least_axes - layout.ndim)
        shape, strides = ints(layout.shape + ones), ints(layout.strides + ones)
        self.core.cudnnSetTensorNdDescriptor(
            tensor, DATA_TYPES[layout.dtype], len(shape), shape, strides
        )
        return tensor

    def _by_channel(self, x: TensorDescriptor) -> NativeObject:
        """Describe x with its spatial axes merged, for calls that treat all positions alike."""
        return self._tensor(x.like((*x.shape[:2], math.prod(x.shape[2:]), 1)))

    def _flat(self, x: TensorDescriptor) -> NativeObject:
        """Describe x as one row, for elementwise calls."""
        return self._tensor(dense((1, 1, 1, x.size), x.dtype))


class AdvancedBase(LegacyBase):
    """For the recurrent and CTC calls, whose sub-library cudnn_adv is loaded on first use."""

    @functools.cached_property
    def library(self) -> Library:
        return Library(cudnn_adv.TABLE)


class LegacyCall(CallOperation):
    """One native call.

    Args:
        arguments: those after the handle. A string stands for "alpha", "beta", the "workspace" or
            an operand's buffer, or for a null pointer if there is no such operand.
        library: the one that has the function, if that is not the core.
        cleared: the operands that are first filled with zeros.
        parts: descriptors to which the arguments refer.
    """

    def __init__(
        self,
        calls: LegacyBase,
        call: CallSpec,
        function: str,
        *arguments: Any,
        library: Library | None = None,
        cleared: Sequence[str] = (),
        parts: object = None,
    ) -> None:
        super().__init__(calls.runtime, call)
        self._core, self._handle, self._library = calls.core, calls.handle, library or calls.core
        self._arguments, self._cleared, self._parts = arguments, cleared, parts
        self.method, self.launches = function, 1 + len(cleared)

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        scale = scalar_ctype(self.inputs[0].dtype)
        values: dict[str, Any] = {
            "alpha": ctypes.byref(scale(alpha)),
            "beta": ctypes.byref(scale(beta)),
            "workspace": workspace and workspace.address,
        }
        values |= {name: buffer.address for name, buffer in zip(self.operands, buffers)}
        arguments = [values.get(x) if isinstance(x, str) else x for x in self._arguments]
        function = getattr(self._library, self.method)

        def run(stream: CudaStream) -> None:
            for name in self._cleared:
                self.runtime.memory.fill(values[name], b"\0", self.operands[name].nbytes, stream)
            self._core.cudnnSetStream(self._handle, stream.handle)
            function(self._handle, *arguments)

        return run
