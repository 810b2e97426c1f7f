"""3 x 3 convolutions at stride 1, with up to four times fewer multiplications (Lavin and Gray).

F(m x m, 3 x 3) makes an m x m tile of the output from an (m + 2) x (m + 2) tile of the input; m is
called `side` here. Input tiles and filters are transformed into (m + 2)**2 components each. Every
component is then a matrix product over the channels, and the results are transformed back.

Of the input and the filters, the smaller is transformed up front, and the larger a block at a
time. The method would smear a NaN or an infinity over its tile, so a routine that meets one gives
up, and a direct convolution takes over.
"""

from __future__ import annotations

import ctypes
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.base.enums import ConvolutionMode, DataType, NumericalNote
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES
from cudnnwrap.cpu.llvm.epilogue import NO_EPILOGUE
from cudnnwrap.cpu.llvm.products import CompiledProduct, NativeConvolution, PackedForm
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine
from cudnnwrap.cpu.llvm.winograd_schedules import (
    WinogradSchedule,
    forward_schedule,
    gradient_schedule,
)
from cudnnwrap.cpu.llvm.winograd_transforms import POINTS, Tiling
from cudnnwrap.cpu.llvm.words import PAIR, Types
from cudnnwrap.cpu.threads import Job
from cudnnwrap.library.calls.convolution import Convolution, Direction
from cudnnwrap.library.calls.fused_product import FusedProduct
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.runtime.runtime import Runtime

_SPEEDUP_OF_PAIRS = 1.6
"""How much faster a direct convolution is with bfloat16 dot products. This method has no use for
those, since its transformed values need all of float32's precision."""
_MOST_PACKED_FILTERS = 256 * 256
"""In input times output channels. Transformed filters take four times the memory."""
_FLOAT_BYTES = 4
_SMALL_TILE_PENALTY = 1 << 21
"""The multiplications that 2 x 2 tiles must save, since their routines take time to compile too."""


def best_side(call: Convolution) -> int | None:
    """The output tile's side that should be fastest, or None if a direct convolution should be."""
    settings, (filters, channels, *taps) = call.settings, call.w.shape
    if (
        (*taps, *settings.stride, *settings.dilation, settings.groups) != (3, 3, 1, 1, 1, 1, 1)
        or max(map(max, settings.padding)) > 2
        or settings.mode is not ConvolutionMode.CROSS_CORRELATION
        or call.x.dtype.widened is not DataType.FLOAT32
        or (filters | channels) % tiles.lanes_of("float")
    ):
        return None

    def cost(side: int) -> float:
        """In multiplications. The constants stand for the transforms, and were fitted."""
        count: int = Tiling.of(call, side).count
        penalty = _SMALL_TILE_PENALTY if side == 2 else 0
        return penalty + (side + 2) ** 2 * (
            (count * 1.1 + 30) * filters * channels + 14 * count * (filters + channels)
        )

    side = min(POINTS, key=cost)
    speedup = _SPEEDUP_OF_PAIRS if Types.of(call.x.dtype).word == PAIR else 1
    return side if cost(side) < (call.y.size + 30 * filters) * channels * 9 / speedup else None


class Winograd(CompiledProduct):
    method, notes = "compiled Winograd", frozenset([NumericalNote.WINOGRAD])

    def __init__(
        self,
        runtime: Runtime,
        call: Matmul | Convolution | FusedProduct,
        side: int,
        widens: bool = False,
    ) -> None:
        self._side = side
        super().__init__(runtime, call, widens)

    def _widening(self) -> Winograd:
        return Winograd(self.runtime, self._call, self._side, widens=True)

    def _prepare(self, call: Convolution) -> None:
        tiling, flipped = Tiling.of(call, self._side), call.direction is Direction.BACKWARD_DATA
        arguments = LLVM_TYPES[self.dtype], tiling, self._side
        self._last: CompiledRoutine | None = None
        """The epilogue of a filter gradient, which is a pass of its own."""
        if call.direction is Direction.BACKWARD_FILTER:
            self._schedule = gradient_schedule(*arguments)
            if self._epilogue.function:
                self._last = self._epilogue.over(call.w.size)
        else:
            self._schedule = forward_schedule(*arguments, flipped, self._epilogue)
        self._filters = _Filters(self.dtype, tiling.channels, tiling.filters, self._side, flipped)
        sizes = (
            self._schedule.shared * (not self._is_packed),
            threads.count() * self._schedule.private,
        )
        self._scratch = [self.workspace.reserve((n,), DataType.FLOAT32).offset for n in sizes]

    def packed_form(self) -> PackedForm | None:
        is_small = self._filters.channels * self._filters.filters <= _MOST_PACKED_FILTERS
        return self._filters if self._schedule.starts_with_filters and is_small else None

    def jobs(self, a: int, b: int, c: int, scratch: int, *operands: int) -> list[Job]:
        routines, (shared, private) = self._schedule.routines, (scratch + n for n in self._scratch)
        if self._is_packed:
            routines, shared = routines[1:], b + self._filters.original_bytes

        def directly() -> None:
            workspace = np.empty(self._direct.workspace.nbytes, np.uint8)
            threads.run(self._direct.jobs(a, b, c, workspace.ctypes.data, *operands))

        steps: list[Job] = [
            x(a, b, c, shared, private, *operands, fallback=directly) for x in routines
        ]
        return [*steps, self._last(c, *operands)] if self._last else steps

    @cached_property
    def _direct(self) -> NativeConvolution:
        """For the same addresses, on filters that are not packed."""
        call: Any = self._call
        if isinstance(call, FusedProduct):
            inside = None if self._last else call.epilogue
            return NativeConvolution(self.runtime, replace(call, epilogue=inside, packing=None))
        staged: dict[str, Any] = dict(zip(call.operands, self.used_layouts))
        return NativeConvolution(self.runtime, replace(call, **staged))


class _Filters(NamedTuple):
    """Filters that are transformed beforehand. The original ones come first, for the fallback."""

    dtype: DataType
    channels: int
    filters: int
    side: int
    flipped: bool

    @property
    def _schedule(self) -> WinogradSchedule:
        """That of an image with many tiles. Its first routine is the same for all such images."""
        tiling = Tiling(self.channels, self.filters, self.filters, *[1] * (len(Tiling._fields) - 3))
        element_type = LLVM_TYPES[self.dtype]
        return forward_schedule(element_type, tiling, self.side, self.flipped, NO_EPILOGUE)

    @property
    def original_bytes(self) -> int:
        return 9 * self.channels * self.filters * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.original_bytes + self._schedule.shared * _FLOAT_BYTES

    @property
    def workspace_size(self) -> int:
        return threads.count() * self._schedule.private * _FLOAT_BYTES

    def jobs(self, weights: int, packed: int, workspace: int) -> list[Job]:
        transform = self._schedule.routines[0]
        return [
            partial(ctypes.memmove, packed, weights, self.original_bytes),
            transform(0, weights, 0, packed + self.original_bytes, workspace),
        ]
