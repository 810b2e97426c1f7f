"""Matrix products and convolutions, as contractions."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from cudnnwrap.base.descriptors import Array, Shape, TensorDescriptor, channels_last, dense
from cudnnwrap.base.enums import ConvolutionMode
from cudnnwrap.cpu.llvm import epilogue, words
from cudnnwrap.cpu.llvm.axes import Axis
from cudnnwrap.cpu.llvm.epilogue import NO_EPILOGUE, EpilogueNumbers
from cudnnwrap.cpu.llvm.gemm import FEW_ROWS, Contraction
from cudnnwrap.cpu.llvm.padding import Borders, Padding, padding_routine, zeroing_routine
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine
from cudnnwrap.cpu.llvm.words import Types
from cudnnwrap.cpu.operation import BlasOperation
from cudnnwrap.cpu.steps import Steps
from cudnnwrap.cpu.threads import Job
from cudnnwrap.library.calls.convolution import Convolution, Direction
from cudnnwrap.library.calls.fused_product import FusedProduct
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_CHANNELS_THAT_FILL_A_TILE = 32


class PackedForm(Protocol):
    """How a product's weights are packed beforehand."""

    def __hash__(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def workspace_size(self) -> int: ...

    def jobs(self, weights: int, packed: int, workspace: int) -> list[Job]: ...


class CompiledProduct(BlasOperation):
    """A product that reads and writes half types itself, unless it `widens` them in copies.

    The operands of a `FusedProduct` are in the layouts that it needs.
    """

    method = "compiled"

    def __init__(
        self, runtime: Runtime, call: Matmul | Convolution | FusedProduct, widens: bool = False
    ) -> None:
        operands, fused = call.operands, call if isinstance(call, FusedProduct) else None
        order = channels_last(call.x.ndim) if isinstance(call, Convolution) else None
        widens = widens or not words.can_load(next(iter(operands.values())).dtype)
        super().__init__(runtime, call.name, operands, order, widens)
        self._call, self._problem = call, fused.product if fused else call
        self._is_packed = bool(fused and fused.packing)
        self._epilogue, self._epilogue_code = NO_EPILOGUE, None
        if fused and fused.epilogue:
            self._epilogue_code = epilogue.compiled(fused.epilogue)
            self._epilogue = EpilogueNumbers(self._epilogue_code.address, fused.channels)
        self._prepare(self._problem)

    @abstractmethod
    def _prepare(self, call: Any) -> None:
        """Chooses the routines, and reserves their scratch."""

    @abstractmethod
    def jobs(self, a: int, b: int, c: int, scratch: int, *operands: int) -> list[Job]:
        """The work on these addresses. The last are those of the epilogue's operands."""

    @abstractmethod
    def packed_form(self) -> PackedForm | None:
        """How the second factor is best packed beforehand, if that gains anything."""

    @cached_property
    def _in_float32(self) -> "CompiledProduct":
        """For `alpha` and `beta`, which must come before the rounding to a half type."""
        other = self._widening()
        other.own_scratch = True
        return other

    def _widening(self) -> "CompiledProduct":
        return type(self)(self.runtime, self._call, widens=True)

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        is_scaled = alpha != 1 or beta
        if is_scaled and self.dtype.is_half:
            return self._in_float32.task(buffers, None, alpha, beta)
        if is_scaled or any(self._staging):
            return super().task(buffers, workspace, alpha, beta)
        # The usual call needs no NumPy arrays, which take longer to make than its job.
        a, b, *operands, c = [buffer.address for buffer in buffers]
        jobs = self.jobs(a, b, c, workspace.address if workspace else 0, *operands)
        return Steps(jobs, self._epilogue_code)

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        a, b, *operands, c, scratch = (array.ctypes.data for array in (*arrays, workspace))
        return self.jobs(a, b, c, scratch, *operands)


class NativeMatmul(CompiledProduct):
    rounds = False
    """Whether float32 factors may be rounded to bfloat16."""

    def _prepare(self, call: Matmul) -> None:
        a, b, c = (call.a, call.b, call.c) if self._is_packed else self._matrices()
        batch_strides = [x.strides[0] if x.ndim == 3 else 0 for x in (a, b, c)]
        batch = [Axis(n, *batch_strides) for n in c.shape[:-2]]
        rows = Axis(c.shape[-2], a=a.strides[-2], c=c.strides[-2])
        depth = Axis(a.shape[-1], a=a.strides[-1], b=b.strides[-2])
        columns = Axis(c.shape[-1], b=b.strides[-1], c=1)
        types = Types.of(self.dtype, self.rounds)
        self._product = Contraction(types, batch, [rows], [depth], columns)
        if columns.extent < FEW_ROWS < rows.extent and depth.a == 1:
            # Its transpose has few rows, and its vectors have no empty lanes.
            *batch, rows, depth, columns = _swapped([*batch, columns, depth, rows])
            self._product = Contraction(types, batch, [rows], [depth], columns, swapped=True)
        self._job = self._product.prepare(self.workspace, self._epilogue, self._is_packed)

    def _matrices(self) -> list[TensorDescriptor]:
        return [*self.used_layouts[:2], self.used_layouts[-1]]

    def jobs(self, a: int, b: int, c: int, scratch: int, *operands: int) -> list[Job]:
        return [self._job(a, b, c, scratch, *operands)]

    def packed_form(self) -> PackedForm | None:
        return self._product.packing()


class RoundingMatmul(NativeMatmul):
    rounds = True


def _swapped(axes: Sequence[Axis]) -> list[Axis]:
    """The axes of the product in which a and b have changed places."""
    return [Axis(extent, b, a, c) for extent, a, b, c in axes]


class NativeConvolution(CompiledProduct):
    """An implicit GEMM. It pads its input first, so that all windows have the same strides."""

    def _prepare(self, call: Convolution) -> None:
        self._order = order = channels_last(call.x.ndim)
        self._types = Types.of(self.dtype)
        x, w, y = (dense(each.shape, self.dtype, order) for each in (call.x, call.w, call.y))
        self._settings, self._groups, self._w = call.settings, call.settings.groups, w
        self._filters, self._channels = w.shape[0] // self._groups, w.shape[1]
        self._tap_strides, self._first_tap = list(w.strides[2:]), 0
        if call.settings.mode is ConvolutionMode.CONVOLUTION:
            self._first_tap = sum((n - 1) * step for n, step in zip(w.shape[2:], self._tap_strides))
            self._tap_strides = [-step for step in self._tap_strides]
        self._pad_routine: CompiledRoutine | None = None
        self._borders, self._corner = Borders(0, 0, [0] * (x.ndim - 2)), 0
        """If the first operand is not copied: its borders, and where its padding would start."""
        self._clears = False
        # Each yields contractions, with the offset in elements at which a, b and c start.
        products = {
            Direction.FORWARD: self._forward,
            Direction.BACKWARD_DATA: self._backward_data,
            Direction.BACKWARD_FILTER: self._backward_filter,
        }[call.direction](x, y)
        self._contractions = list(products)
        # The phases of a data gradient each write a part of the result, so its epilogue comes last.
        is_whole = len(self._contractions) == 1 and not self._clears
        # So does that of one filter's gradient, whose rows start in the middle of the channels.
        has_channel_rows = call.direction is Direction.BACKWARD_FILTER and self._filters == 1
        inside, self._last = self._epilogue, None
        if inside.function and (has_channel_rows or not is_whole):
            inside, self._last = NO_EPILOGUE, inside.over(self.output.size)
        self._products = [
            (each.prepare(self.workspace, inside, self._is_packed), offsets)
            for each, offsets in self._contractions
        ]

    def jobs(self, a: int, b: int, c: int, scratch: int, *operands: int) -> list[Job]:
        steps: list[Job] = []
        if self._clears:
            steps.append(zeroing_routine(self.used_layouts[-1].nbytes)(c))
        if self._pad_routine:
            padded = scratch + self._padded.offset
            steps.append(self._pad_routine(a, padded))
            a = padded
        a += self._corner * self.dtype.itemsize
        for job, offsets in self._products:
            one, other, out = (x + n * self.dtype.itemsize for x, n in zip((a, b, c), offsets))
            steps.append(job(one, other, out, scratch, *operands))
        return [*steps, self._last(c, *operands)] if self._last else steps

    def packed_form(self) -> PackedForm | None:
        if len(self._contractions) != 1:
            return None
        ((product, (_, first_tap, _)),) = self._contractions
        return None if first_tap else product.packing()

    def _with_padding(self, x: TensorDescriptor, padding: Padding) -> TensorDescriptor:
        """Arranges for the first operand to be padded, and returns the layout that results.

        A depthwise convolution takes no longer than that copy would, so it tests its reads instead.
        """
        if not any(map(any, padding)):
            return x
        if self._groups > 1 and self._filters == self._channels == 1:
            longest = max(*self._settings.stride, *self._settings.dilation)
            if borders := Borders.of(x.shape[2:], padding, longest):
                self._borders = borders
                self._corner = -sum(n * step for (n, _), step in zip(padding, x.strides[2:]))
                return x
        shape = (*x.shape[:2], *(n + sum(sides) for n, sides in zip(x.shape[2:], padding)))
        self._padded = self.workspace.reserve(shape, self.dtype, self._order)
        self._pad_routine = padding_routine(x, padding)
        return self._padded.descriptor

    def _windows(self, x: TensorDescriptor, y: TensorDescriptor) -> tuple[list[Axis], list[Axis]]:
        """The axes of the outputs and of a window, where a is the padded x, b is w and c is y.

        The third stride of each is that of the borders' codes.
        """
        x, settings = self._with_padding(x, self._settings.padding), self._settings
        codes = self._borders.steps
        outputs = zip(y.shape[2:], x.strides[2:], settings.stride, y.strides[2:], codes)
        taps = zip(self._w.shape[2:], x.strides[2:], settings.dilation, self._tap_strides, codes)
        return (
            [
                Axis(y.shape[0], a=x.strides[0], c=y.strides[0]),
                *(Axis(n, a * step, code * step, c) for n, a, step, c, code in outputs),
            ],
            [
                *(Axis(n, a * gap, b, code * gap) for n, a, gap, b, code in taps),
                Axis(self._channels, a=1, b=1),
            ],
        )

    def _forward(
        self, x: TensorDescriptor, y: TensorDescriptor
    ) -> Iterator[tuple[Contraction, Shape]]:
        (outputs, window), step = self._windows(x, y), self._w.strides[0]
        groups = Axis(self._groups, self._channels, self._filters * step, self._filters)
        filters = Axis(self._filters, b=step, c=1)
        product = Contraction(self._types, [groups], outputs, window, filters, self._borders[:2])
        yield product, (0, self._first_tap, 0)

    def _backward_filter(
        self, x: TensorDescriptor, y: TensorDescriptor
    ) -> Iterator[tuple[Contraction, Shape]]:
        (outputs, window), step = self._windows(x, y), self._w.strides[0]
        groups = Axis(self._groups, self._channels, self._filters, self._filters * step)
        rows = [Axis(n, a, code, b) for n, a, b, code in window]
        depth = [Axis(n, a, c, code) for n, a, code, c in outputs]
        filters = Axis(self._filters, b=1, c=step)
        product = Contraction(self._types, [groups], rows, depth, filters, self._borders[:2])
        # With the channels as columns, the result has w's layout and need not be transposed.
        if self._channels >= _CHANNELS_THAT_FILL_A_TILE:
            batch, depth = _swapped([groups, *rows[:-1]]), _swapped(depth)
            product = Contraction(
                self._types,
                batch,
                [Axis(self._filters, a=1, c=step)],
                depth,
                Axis(self._channels, b=1, c=1),
                swapped=True,
            )
        yield product, (0, 0, self._first_tap)

    def _backward_data(
        self, x: TensorDescriptor, y: TensorDescriptor
    ) -> Iterator[tuple[Contraction, Shape]]:
        """One product for each phase: the positions of x that are equal modulo the stride."""
        settings, step = self._settings, self._w.strides[0]
        sizes = zip(
            x.shape[2:], self._w.shape[2:], settings.stride, settings.dilation, settings.padding
        )
        phases = [
            list(_phases(n, taps, stride, dilation, before))
            for n, taps, stride, dilation, (before, _) in sizes
        ]
        # A position that no tap reads is in no phase, and its gradient is 0.
        self._clears = any(sum(p.size for p in each) < n for each, n in zip(phases, x.shape[2:]))
        padding = [
            (
                max([0, *(-p.lowest for p in each)]),
                max([0, *(p.window + p.size - n for p in each)]),
            )
            for each, n in zip(phases, y.shape[2:])
        ]
        y = self._with_padding(y, padding)
        groups = Axis(self._groups, self._filters, self._filters * step, self._channels)
        for phase in itertools.product(*phases):
            rows = [Axis(x.shape[0], a=y.strides[0], c=x.strides[0])]
            depth = []
            y_offset, w_offset, x_offset = 0, self._first_tap, 0
            origin, mask, codes = self._borders
            strides = zip(y.strides[2:], self._tap_strides, x.strides[2:], codes)
            for p, (a, b, c, code), stride, (before, _) in zip(
                phase, strides, settings.stride, padding
            ):
                rows.append(Axis(p.size, a, code, c * stride))
                back = -p.window_step
                depth.append(Axis(len(p.taps), a * back, b * p.taps.step, code * back))
                y_offset += (p.window + before) * a
                origin += (p.window + before) * code
                w_offset += p.taps[0] * b
                x_offset += p.first * c
            depth.append(Axis(self._filters, a=1, b=step))
            channels = Axis(self._channels, b=1, c=1)
            product = Contraction(self._types, [groups], rows, depth, channels, (origin, mask))
            yield product, (y_offset, w_offset, x_offset)


class _Phase(NamedTuple):
    """Along one axis: positions of x that are a stride apart, and the taps that read them."""

    first: int
    size: int
    """The number of positions."""
    taps: range
    window: int
    """The window that reads the first position with the first tap."""
    window_step: int
    """How many windows earlier each further tap reads it."""

    @property
    def lowest(self) -> int:
        """The first window that the phase needs. Below 0, y must be padded."""
        return self.window - self.window_step * (len(self.taps) - 1)


def _phases(extent: int, taps: int, stride: int, dilation: int, before: int) -> Iterator[_Phase]:
    common = math.gcd(stride, dilation)
    for first in range(min(stride, extent)):
        used_taps = [tap for tap in range(taps) if (first + before - tap * dilation) % stride == 0]
        if used_taps:
            window = (first + before - used_taps[0] * dilation) // stride
            yield _Phase(
                first,
                len(range(first, extent, stride)),
                range(used_taps[0], taps, stride // common),
                window,
                dilation // common,
            )
