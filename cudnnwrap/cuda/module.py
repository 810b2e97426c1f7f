"""Compiled code on the device, and its launches."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.cuda.stream import CudaStream


def pack(words: Sequence[int]) -> Any:
    """Return cuLaunchKernel's `kernelParams` for arguments of up to 64 bits each.

    It is one array: a pointer to each value, and then the values.
    """
    count = len(words)
    packed = (ctypes.c_uint64 * (2 * count))()
    first_value = ctypes.addressof(packed) + 8 * count
    packed[:] = [*range(first_value, first_value + 8 * count, 8), *words]
    return packed


class Module:
    """A cubin or PTX image that is loaded on a GPU."""

    def __init__(self, context: Context, image: bytes) -> None:
        self._cu = cu = context.driver
        context.bind()
        self._native = NativeObject(
            cu.cuModuleLoadData(image), context.waiting_destructor(cu.cuModuleUnload)
        )

    def function(self, name: str) -> Any:
        return self._cu.cuModuleGetFunction(self._native.value, name.encode())

    def launch(
        self,
        function: Any,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        arguments: Any,
        stream: CudaStream,
    ) -> None:
        """Enqueue a kernel of this module, with `arguments` from `pack`."""
        address = ctypes.addressof(arguments)
        self._cu.cuLaunchKernel(function, *grid, *block, shared_bytes, stream.handle, address, 0)
