"""Matrix products and convolutions, as contractions."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cudnnwrap.base.descriptors import Array, Shape, TensorDescriptor, channels_last, dense
from cudnnwrap.base.enums import ConvolutionMode
from cudnnwrap.cpu.llvm.builder import positions
from cudnnwrap.cpu.llvm.gemm import Axis, Contraction
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine, count_parts
from cudnnwrap.cpu.operation import BlasOperation
from cudnnwrap.cpu.threads import Job
from cudnnwrap.library.calls.convolution import Convolution, Direction
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.runtime.runtime import Runtime

Padding = Sequence[tuple[int, int]]


def addresses(*arrays: Array) -> list[int]:
    return [array.ctypes.data for array in arrays]


class NativeMatmul(BlasOperation):
    method = "compiled"

    def __init__(self, runtime: Runtime, problem: Matmul) -> None:
        super().__init__(runtime, "matmul", problem.operands)
        a, b, c = self.used_layouts
        batch = [Axis(n, *(x.strides[0] * (x.ndim == 3) for x in (a, b, c))) for n in c.shape[:-2]]
        rows = Axis(c.shape[-2], a=a.strides[-2], c=c.strides[-2])
        depth = Axis(a.shape[-1], a=a.strides[-1], b=b.strides[-2])
        columns = Axis(c.shape[-1], b=b.strides[-1], c=1)
        self._job = Contraction(self.dtype, batch, [rows], [depth], columns).prepare(self.workspace)

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        return [self._job(*addresses(*arrays, workspace))]


class NativeConvolution(BlasOperation):
    """Pads its input first, so that every window lies at fixed distances."""

    method = "compiled"

    def __init__(self, runtime: Runtime, problem: Convolution) -> None:
        self._order = order = channels_last(problem.x.ndim)
        super().__init__(runtime, problem.direction.call, problem.operands, order)
        x, w, y = (
            dense(each.shape, self.dtype, order) for each in (problem.x, problem.w, problem.y)
        )
        self._settings, self._groups, self._w = problem.settings, problem.settings.groups, w
        self._filters, self._channels = w.shape[0] // self._groups, w.shape[1]
        self._taps, self._first_tap = list(w.strides[2:]), 0
        if problem.settings.mode is ConvolutionMode.CONVOLUTION:
            self._first_tap = sum((n - 1) * step for n, step in zip(w.shape[2:], self._taps))
            self._taps = [-step for step in self._taps]
        self._pad: Callable[..., Callable[..., NativeJob]] | None = None
        self._clears = False
        parts = {
            Direction.FORWARD: self._forward,
            Direction.BACKWARD_DATA: self._backward_data,
            Direction.BACKWARD_FILTER: self._backward_filter,
        }[problem.direction](x, y)
        self._parts = [(each.prepare(self.workspace), shifts) for each, shifts in list(parts)]

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        a, b, c, scratch = addresses(*arrays, workspace)
        steps: list[Job] = []
        if self._clears:
            steps.append(_filling(arrays[2].nbytes)(c))
        if self._pad:
            steps.append(self._pad()(a, a := scratch + self._padded.offset))
        for job, shifts in self._parts:
            one, other, out = (x + n * self.dtype.itemsize for x, n in zip((a, b, c), shifts))
            steps.append(job(one, other, out, scratch))
        return steps

    def _with_padding(self, x: TensorDescriptor, padding: Padding) -> TensorDescriptor:
        if not any(map(any, padding)):
            return x
        shape = (*x.shape[:2], *(n + sum(sides) for n, sides in zip(x.shape[2:], padding)))
        self._padded = self.workspace.reserve(shape, self.dtype, self._order)
        self._pad = functools.cache(functools.partial(_padding, x, padding))
        return self._padded.descriptor

    def _windows(self, x: TensorDescriptor, y: TensorDescriptor) -> tuple[list[Axis], list[Axis]]:
        """The positions, with y as c, and a window's cells, with w as b. The padded x is a."""
        x, settings = self._with_padding(x, self._settings.padding), self._settings
        places = zip(y.shape[2:], x.strides[2:], settings.stride, y.strides[2:])
        taps = zip(self._w.shape[2:], x.strides[2:], settings.dilation, self._taps)
        return (
            [
                Axis(y.shape[0], a=x.strides[0], c=y.strides[0]),
                *(Axis(n, a=a * step, c=c) for n, a, step, c in places),
            ],
            [*(Axis(n, a=a * gap, b=b) for n, a, gap, b in taps), Axis(self._channels, a=1, b=1)],
        )

    def _forward(
        self, x: TensorDescriptor, y: TensorDescriptor
    ) -> Iterator[tuple[Contraction, Shape]]:
        (places, window), step = self._windows(x, y), self._w.strides[0]
        groups = Axis(self._groups, self._channels, self._filters * step, self._filters)
        filters = Axis(self._filters, b=step, c=1)
        yield Contraction(self.dtype, [groups], places, window, filters), (0, self._first_tap, 0)

    def _backward_filter(
        self, x: TensorDescriptor, y: TensorDescriptor
    ) -> Iterator[tuple[Contraction, Shape]]:
        (places, window), step = self._windows(x, y), self._w.strides[0]
        groups = Axis(self._groups, self._channels, self._filters, self._filters * step)
        rows, depth = (
            [Axis(n, a=a, c=b) for n, a, b, _ in window],
            [Axis(n, a=a, b=c) for n, a, _, c in places],
        )
        filters = Axis(self._filters, b=1, c=step)
        product = Contraction(self.dtype, [groups], rows, depth, filters)
        # With enough channels to fill the vectors, the result need not be transposed.
        if self._channels >= 32:
            batch, depth = (
                [Axis(n, b, a, c) for n, a, b, c in axes] for axes in ([groups, *rows[:-1]], depth)
            )
            product = Contraction(
                self.dtype,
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
        """The cells that are alike modulo the stride meet the same taps, and are one product."""
        settings, step = self._settings, self._w.strides[0]
        sizes = zip(
            x.shape[2:], self._w.shape[2:], settings.stride, settings.dilation, settings.padding
        )
        phases = [
            list(_phases(n, taps, stride, gap, before))
            for n, taps, stride, gap, (before, _) in sizes
        ]
        self._clears = any(sum(p.cells for p in each) < n for each, n in zip(phases, x.shape[2:]))
        padding = [
            (
                max([0, *(-p.lowest for p in each)]),
                max([0, *(p.window + p.cells - n for p in each)]),
            )
            for each, n in zip(phases, y.shape[2:])
        ]
        y = self._with_padding(y, padding)
        groups = Axis(self._groups, self._filters, self._filters * step, self._channels)
        for phase in itertools.product(*phases):
            rows, depth, shifts = (
                [Axis(x.shape[0], a=y.strides[0], c=x.strides[0])],
                [],
                [0, self._first_tap, 0],
            )
            for p, a, b, c, stride, (before, _) in zip(
                phase, y.strides[2:], self._taps, x.strides[2:], settings.stride, padding
            ):
                rows.append(Axis(p.cells, a=a, c=c * stride))
                depth.append(Axis(len(p.taps), a=-a * p.back, b=b * p.taps.step))
                shifts = [
                    sum(pair)
                    for pair in zip(shifts, ((p.window + before) * a, p.taps[0] * b, p.first * c))
                ]
            depth.append(Axis(self._filters, a=1, b=step))
            yield (
                Contraction(self.dtype, [groups], rows, depth, Axis(self._channels, b=1, c=1)),
                tuple(shifts),
            )


class _Phase(NamedTuple):
    """Along one axis: `cells` of x, a stride apart from `first` on, and the taps that meet them."""

    first: int
    cells: int
    taps: range
    window: int
    """That of the first cell and the first tap. Each further tap's is `back` earlier."""
    back: int

    @property
    def lowest(self) -> int:
        return self.window - self.back * (len(self.taps) - 1)


def _phases(extent: int, taps: int, stride: int, gap: int, before: int) -> Iterator[_Phase]:
    common = math.gcd(stride, gap)
    for first in range(min(stride, extent)):
        if meet := [tap for tap in range(taps) if not (first + before - tap * gap) % stride]:
            window = (first + before - meet[0] * gap) // stride
            yield _Phase(
                first,
                len(range(first, extent, stride)),
                range(meet[0], taps, stride // common),
                window,
                gap // common,
            )


def _filling(nbytes: int) -> Callable[..., NativeJob]:
    """(c), which becomes zeros."""
    code = Routine(count_parts(nbytes, nbytes, 1 << 18))
    start, stop = code.share(nbytes)
    (code.operand(0, "i8") + start).clear(stop - start)
    return code.finish()


def _padding(x: TensorDescriptor, padding: Padding) -> Callable[..., NativeJob]:
    """(x, padded), line by line."""
    outer = [(x.shape[0], 0, 0), *((n, *sides) for n, sides in zip(x.shape[2:-1], padding))]
    counts, cell = [sum(each) for each in outer], x.shape[1] * x.dtype.itemsize
    before, length, after = (n * cell for n in (padding[-1][0], x.shape[-1], padding[-1][1]))
    code = Routine(count_parts(math.prod(counts), x.nbytes, 1 << 16))
    with code.loop(*code.share(math.prod(counts))) as line:
        target, source, inside = (
            code.operand(1, "i8") + line * (before + length + after),
            line * 0,
            line >= 0,
        )
        for at, (extent, margin, _) in zip(positions(line, counts), outer):
            source, inside = (
                source * extent + at - margin,
                inside & (at >= margin) & (at < margin + extent),
            )
        with code.when(inside):
            target.clear(before)
            (target + before).copy(code.operand(0, "i8") + source * length, length)
            (target + before + length).clear(after)
        with code.when(inside ^ 1):
            target.clear(before + length + after)
    return code.finish()
