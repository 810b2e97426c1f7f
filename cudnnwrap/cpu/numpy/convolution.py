"""Convolution as matrix products on windows, in blocks that stay in the cache.

Arrays are channels-last here. A block's windows are unfolded into a matrix for each group, with
a row for each output position and a column for each tap and channel.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cudnnwrap.base.descriptors import Array, channels_last, dense
from cudnnwrap.base.enums import ConvolutionMode
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.operation import BlasOperation
from cudnnwrap.cpu.threads import Job
from cudnnwrap.library.calls.convolution import Convolution, ConvolutionDescriptor, Direction
from cudnnwrap.runtime.runtime import Runtime

_BLOCK_BYTES = 1 << 19
"""An unfolded block of this size stays in the second-level cache."""
_MIN_ROWS = 384
"""BLAS packs the filters anew for each product, which pays only with enough rows."""
_MIN_MULTIPLICATIONS_PER_THREAD = 1 << 21


def _as_forward(call: Convolution) -> Convolution | None:
    """At stride 1 the data gradient is a convolution by flipped filters, with no scatter."""
    settings, (filters, channels, *taps) = call.settings, call.w.shape
    if call.direction is not Direction.BACKWARD_DATA or set(settings.stride) != {1}:
        return None
    padding = [
        [(count - 1) * dilation - side for side in sides]
        for count, dilation, sides in zip(taps, settings.dilation, settings.padding)
    ]
    groups = settings.groups
    unfolds_far_more = filters // groups > 4 * channels  # it would unfold y in place of x
    if min(map(min, padding)) < 0 or unfolds_far_more:
        return None
    flipped_settings = ConvolutionDescriptor(padding, 1, settings.dilation, groups, settings.mode)
    w = dense((channels * groups, filters // groups, *taps), call.w.dtype)
    return Convolution(Direction.FORWARD, flipped_settings.per_axis(len(taps)), call.y, w, call.x)


class CpuConvolution(BlasOperation):
    """im2col. Each thread has a share: some samples, and some bands of their output lines.

    With `by_lines` it needs no workspace. It unfolds a line at a time, on one thread, into
    scratch of its own.
    """

    def __init__(self, runtime: Runtime, call: Convolution, by_lines: bool) -> None:
        self.method, self.own_scratch = "im2col by lines" if by_lines else "im2col", by_lines
        order = channels_last(call.x.ndim)
        super().__init__(runtime, call.direction.call_name, call.operands, order)
        self._flipped = None
        if forward := _as_forward(call):
            call = forward
            self._flipped = self.workspace.reserve(forward.w.shape, self.dtype, order)
        x, w, y, settings = call.x, call.w, call.y, call.settings
        self._problem, self._groups, self._taps = call, settings.groups, w.shape[2:]
        self._depth = w.size // w.shape[0]
        # With few channels, copies run faster along the image's rows than along a window's.
        self._by_columns = w.shape[1] * w.shape[-1] < min(y.shape[-1], 16)

        samples, lines, *rest = y.shape[0], *y.shape[2:]
        row_bytes = self._groups * self._depth * self.dtype.itemsize
        wanted = max(max(_BLOCK_BYTES // row_bytes, _MIN_ROWS) // math.prod(rest), 1)
        thread_count = max(
            min(threads.count(), y.size * self._depth // _MIN_MULTIPLICATIONS_PER_THREAD), 1
        )
        if by_lines:
            wanted = thread_count = 1
        self._samples = min(max(wanted // lines, 1), -(-samples // thread_count))
        bands = threads.shares(lines, -(-lines // wanted))
        if samples < thread_count and call.direction is not Direction.BACKWARD_DATA:
            # Windows overlap, so the data gradient cannot share a sample between threads.
            bands = threads.shares(lines, -(-len(bands) // thread_count) * thread_count)
            self._shares = [
                (slice(0, samples), bands[s]) for s in threads.shares(len(bands), thread_count)
            ]
        else:
            self._shares = [(share, bands) for share in threads.shares(samples, thread_count)]

        thread_count, reserve = len(self._shares), partial(self.workspace.reserve, dtype=self.dtype)
        padded = [extent + sum(sides) for extent, sides in zip(x.shape[2:], settings.padding)]
        rows = self._samples * max(band.stop - band.start for band in bands) * math.prod(rest)
        self._padded = reserve((thread_count, self._samples, *padded, x.shape[1]))
        self._unfolded = reserve((thread_count, rows * self._groups * self._depth))
        if call.direction is Direction.BACKWARD_FILTER:
            self._sums = reserve(
                (2, thread_count, self._groups, w.shape[0] // self._groups, self._depth)
            )

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        order = channels_last(arrays[0].ndim)
        steps: list[Job] = []
        if self._flipped:
            w, flipped = arrays[1], self._flipped.within(workspace)
            source = (
                np.flip(w, tuple(range(2, w.ndim)))
                .reshape(self._groups, -1, *w.shape[1:])
                .swapaxes(1, 2)
            )
            steps.append(partial(np.copyto, flipped.reshape(source.shape, copy=False), source))
            arrays = [arrays[0], flipped, arrays[2]]
        named = {name: x.transpose(order) for name, x in zip(self._problem.operands, arrays)}
        x, y = named["x"], named["y"]
        filters = named["w"].reshape(self._groups, -1, self._depth)
        build = {
            Direction.FORWARD: self._forward,
            Direction.BACKWARD_DATA: self._backward_data,
            Direction.BACKWARD_FILTER: self._backward_filter,
        }[self._problem.direction]
        jobs = [
            list(build(x, filters, y, thread, workspace)) for thread in range(len(self._shares))
        ]
        steps.append(partial(threads.run_in_parallel, jobs))
        if self._problem.direction is Direction.BACKWARD_FILTER:
            steps.append(partial(np.sum, self._sums.within(workspace)[0], axis=0, out=filters))
        return steps

    def _forward(
        self, x: Array, filters: Array, y: Array, thread: int, workspace: Array
    ) -> Iterator[Job]:
        for unfold, matrix, outputs in self._unfolding(x, y, thread, workspace):
            yield from unfold
            yield partial(np.matmul, matrix, filters.mT, out=outputs)

    def _backward_filter(
        self, x: Array, filters: Array, y: Array, thread: int, workspace: Array
    ) -> Iterator[Job]:
        total, term = self._sums.within(workspace)[:, thread]
        for number, (unfold, matrix, outputs) in enumerate(
            self._unfolding(x, y, thread, workspace)
        ):
            yield from unfold
            yield partial(np.matmul, outputs.mT, matrix, out=term if number else total)
            if number:
                yield partial(np.add, total, term, out=total)

    def _backward_data(
        self, x: Array, filters: Array, y: Array, thread: int, workspace: Array
    ) -> Iterator[Job]:
        for samples, padded, inside in self._batches(thread, workspace):
            yield partial(padded.fill, 0)
            for windows, unfolded, matrix, outputs in self._bands(
                padded, y[samples], thread, workspace
            ):
                yield partial(np.matmul, outputs, filters, out=matrix)
                for tap in itertools.product(*map(range, self._taps)):
                    at: Any = ..., *tap, slice(None)
                    yield partial(np.add, windows[at], unfolded[at], out=windows[at])
            yield partial(np.copyto, x[samples], inside)

    def _unfolding(
        self, x: Array, y: Array, thread: int, workspace: Array
    ) -> Iterator[tuple[list[Job], Array, Array]]:
        """For each block: the steps that unfold it, its matrices, and its rows of y."""
        steps: list[Job] = []
        pads = any(map(any, self._problem.settings.padding))
        if pads:
            steps.append(partial(self._padded.within(workspace)[thread].fill, 0))
        for samples, padded, inside in self._batches(thread, workspace):
            if pads:
                steps.append(partial(np.copyto, inside, x[samples]))
            source = padded if pads else x[samples]
            for windows, unfolded, matrix, outputs in self._bands(
                source, y[samples], thread, workspace
            ):
                yield [*steps, partial(np.copyto, unfolded, windows)], matrix, outputs
                steps = []

    def _batches(self, thread: int, workspace: Array) -> Iterator[tuple[slice, Array, Array]]:
        """For each run of samples: the run, its padded scratch, and that without the padding."""
        share, scratch = self._shares[thread][0], self._padded.within(workspace)[thread]
        sides = zip(self._problem.settings.padding, self._problem.x.shape[2:])
        inside = [slice(before, before + extent) for (before, _), extent in sides]
        for start in range(share.start, share.stop, self._samples):
            count = min(self._samples, share.stop - start)
            yield slice(start, start + count), scratch[:count], scratch[:count, *inside]

    def _bands(
        self, padded: Array, y: Array, thread: int, workspace: Array
    ) -> Iterator[tuple[Array, Array, Array, Array]]:
        """For each band of lines: its windows, scratch like them, that as matrices, and y's."""
        windows, scratch = self._windows(padded), self._unfolded.within(workspace)[thread]
        for band in self._shares[thread][1]:
            block = windows[:, :, band]
            matrix = scratch[: block.size].reshape(self._groups, -1, self._depth)
            if self._by_columns:
                matrix = matrix.reshape(self._groups, self._depth, -1).mT
            outputs = y[:, band].reshape(matrix.shape[1], self._groups, -1, copy=False)
            yield block, matrix.reshape(block.shape, copy=False), matrix, outputs.swapaxes(0, 1)

    def _windows(self, padded: Array) -> Array:
        """A view with the axes: group, sample, output positions, taps, channel."""
        settings, channels = self._problem.settings, self._problem.w.shape[1]
        sample, *spatial, channel = padded.strides
        windows = as_strided(
            padded,
            (self._groups, len(padded), *self._problem.y.shape[2:], *self._taps, channels),
            (
                channels * channel,
                sample,
                *(step * stride for step, stride in zip(spatial, settings.stride)),
                *(step * dilation for step, dilation in zip(spatial, settings.dilation)),
                channel,
            ),
        )
        flipped = settings.mode is ConvolutionMode.CONVOLUTION
        return np.flip(windows, tuple(range(-1 - len(spatial), -1))) if flipped else windows
