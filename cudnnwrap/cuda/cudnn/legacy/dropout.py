"""Dropout on cuDNN's legacy API, and the generator from which it and the RNNs draw."""

import ctypes
from collections.abc import Iterator

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import (
    DataType,
    MemoryKind,
)
from cudnnwrap.cuda.cudnn.legacy.base import (
    LegacyBase,
    LegacyCall,
    supported,
)
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.library.calls.dropout import DropoutCall, DropoutForward
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer, allocate
from cudnnwrap.runtime.runtime import Work

LARGEST_DROPOUT = 1 - 1e-7
"""From here on, the probability is about 1 in float32, and cuDNN would scale by 1 / 0."""


class DropoutCalls(LegacyBase):
    _seed = 0
    _states: Buffer | None = None

    @implements(DropoutCall)
    def _dropout(self, call: DropoutCall) -> Iterator[Operation]:
        has_own_generator = call.settings.seed is not None  # a kernel's takes 16 bytes
        if has_own_generator or not supported(call.x) or call.settings.p >= LARGEST_DROPOUT:
            return
        x, size = self._flat(call.x), ctypes.c_size_t()
        self.core.cudnnDropoutGetReserveSpaceSize(x, size)
        dropout, states = self.dropout_descriptor(call.settings.p)
        if isinstance(call, DropoutForward):
            function, tensors = "cudnnDropoutForward", [x, "x", x, "y"]
        else:
            function, tensors = "cudnnDropoutBackward", [x, "dy", x, "dx"]
        operation = LegacyCall(self, call, function, dropout, *tensors, "mask", size.value)
        # The mask is what cuDNN calls the reserve space, whose form only it knows.
        operands = call.operands | {"mask": dense((size.value,), DataType.UINT8)}
        operation.describe(call.name, operands, call.outputs)
        operation.state = states
        yield operation

    def dropout_descriptor(self, p: float) -> tuple[NativeObject, Buffer]:
        """A descriptor, and the states from which it draws."""
        states, dropout = self._random_states(), self._descriptor("Dropout")
        self.core.cudnnRestoreDropoutDescriptor(
            dropout, self.handle, p, states.address, states.nbytes, self._seed
        )
        return dropout, states

    def _random_states(self) -> Buffer:
        """One generator on the device, which all dropout calls share."""
        if self._states is None:
            self.core.cudnnDropoutGetStatesSize(self.handle, size := ctypes.c_size_t())
            states = allocate(self.runtime, size.value, MemoryKind.DEVICE)
            self._restart(states)
            self._states = states
        return self._states

    def _restart(self, states: Buffer) -> None:
        """Enqueue the seeding of the generator, which cuDNN does when a descriptor is set."""

        def initialise(stream: CudaStream) -> None:
            self.core.cudnnSetStream(self.handle, stream.handle)
            dropout = self._descriptor("Dropout")
            self.core.cudnnSetDropoutDescriptor(
                dropout, self.handle, 0, states.address, states.nbytes, self._seed
            )

        self.runtime.check_not_capturing("seeding dropout, or preparing the first one,")
        Work(self.runtime, initialise, (), (states._allocation,))()

    def seed(self, seed: int) -> None:
        self._seed = seed
        if self._states is not None:
            self._restart(self._states)

    def close(self) -> None:
        self._states = None
