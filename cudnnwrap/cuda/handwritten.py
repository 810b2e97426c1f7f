"""Launches scatter, the scans and the sort, whose points depend on each other."""

from collections.abc import Callable, Sequence
from functools import partial

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen import cumsum, recurrence, scatter, sort
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.cuda.codegen.numbers import power_of_two
from cudnnwrap.library.calls.kernels import ArgsortCall, CumsumCall, RecurrenceCall, ScatterCall
from cudnnwrap.library.compound import CallOperation, in_sequence
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.raw import Parameter, RawKernel
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.pool import padded
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

Compile = Callable[[str, str, Sequence[Parameter]], RawKernel]
Launch = Callable[[Sequence[Buffer]], Task]
"""From a kernel's buffers to the task that launches it."""


class RowScatter(CallOperation):
    """It first sets the output to the initial values, or else to zeros."""

    method, launches = "CUDA C", 2

    def __init__(self, runtime: Runtime, compile: Compile, call: ScatterCall) -> None:
        super().__init__(runtime, call)
        source, threads = scatter.render(call, runtime.options.deterministic)
        self._launch = _prepare(compile, source, "scatter", 3, call.sizes, threads)

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        indices, values, *initial, out = buffers
        memory, nbytes = self.runtime.memory, self.output.nbytes
        if initial:
            start = partial(memory.copy, out.address, initial[0].address, nbytes)
        else:
            start = partial(memory.fill, out.address, b"\0", nbytes)
        return in_sequence([start, self._launch([indices, values, out])])


class Recurrence(CallOperation):
    method = "CUDA C"

    def __init__(self, runtime: Runtime, compile: Compile, call: RecurrenceCall) -> None:
        super().__init__(runtime, call)
        outer, length, inner = call.a.shape
        source, lines = recurrence.render("ab" if call.has_b else "a", call.a.dtype), outer * inner
        sizes = lines, length, inner
        self._launch = _prepare(compile, source, "scan", len(self.operands), sizes, lines)

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        return self._launch(buffers)


class BlockScan(CallOperation):
    """One launch, or else one before and one after the cumsum of its segments' totals."""

    method = "scan"

    def __init__(
        self, runtime: Runtime, compile: Compile, call: CumsumCall, multiprocessors: int
    ) -> None:
        super().__init__(runtime, call)
        (outer, _, inner), dtype = call.x.shape, call.x.dtype
        scan = cumsum.scan_of(call.x.shape, dtype, multiprocessors)

        def prepare(only_totals: bool) -> Launch:
            numbers = [only_totals, *scan.numbers]
            return _prepare(compile, scan.source, "scan", 3, numbers, scan.threads)

        self._last, self.launches = prepare(only_totals=False), 1
        self._before: tuple[Launch, Operation] | None = None
        if scan.segments > 1:
            totals = dense((outer, scan.segments, inner), dtype)
            middle = BlockScan(runtime, compile, CumsumCall(totals), multiprocessors)
            self._before = prepare(only_totals=True), middle
            self._total_bytes = padded(totals.nbytes)
            self.workspace_size = 2 * self._total_bytes + middle.workspace_size
            self.launches += 1 + middle.launches

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        x, y = buffers
        if not self._before:  # no totals are read, so any pointer will do for them
            return self._last([x, x, y])
        assert workspace
        first, middle = self._before
        totals, scanned = workspace, workspace.slice(self._total_bytes)
        rest = workspace.slice(2 * self._total_bytes) if middle.workspace_size else None
        scan_totals = middle.task([totals, scanned], rest, 1.0, 0.0)
        return in_sequence([first([x, x, totals]), scan_totals, self._last([x, scanned, y])])


class MergeSort(CallOperation):
    """One launch sorts tiles. Each further one merges pairs of sorted runs.

    Keys and indices go back and forth between two buffers each: the output and three of scratch.
    """

    method = "merge sort"

    def __init__(self, runtime: Runtime, compile: Compile, call: ArgsortCall) -> None:
        super().__init__(runtime, call)
        dtype, size, length = call.x.dtype, call.x.size, call.x.shape[-1]
        rows, width = size // length, min(power_of_two(length), sort.TILE)
        padded_length = -(-length // width) * width
        wide = not sort.TILE < length <= 1 << 32
        numbers = [rows, length, padded_length, width, call.descending, call.nan_first, wide]
        threads = -(-rows * padded_length // sort.TILE) * THREADS
        self._tiles = _prepare(compile, sort.tiles(dtype), "sort_tiles", 3, numbers, threads)
        runs = [sort.TILE << n for n in range(((length - 1) // sort.TILE).bit_length())]
        self._merges = [
            _prepare(compile, sort.merge(dtype), "merge_runs", 4, numbers, threads)
            for numbers in ([length, run, wide, run == runs[-1]] for run in runs)
        ]
        self._key_bytes = padded(size * sort.key_size(dtype))
        self.launches = 1 + len(runs)
        self.workspace_size = 2 * self._key_bytes + self.output.nbytes if runs else 0

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        x, indices = buffers
        if not self._merges:  # no keys are stored, so any pointer will do for them
            return self._tiles([x, indices, indices])
        assert workspace
        keys, other_keys, other_indices = (workspace.slice(n * self._key_bytes) for n in range(3))
        source, target = [keys, indices], [other_keys, other_indices]
        if len(self._merges) % 2:  # so that the last merge writes the output
            source, target = target, source
        tasks = [self._tiles([x, *source])]
        for merge in self._merges:
            tasks.append(merge([*source, *target]))
            source, target = target, source
        return in_sequence(tasks)


def _prepare(
    compile: Compile,
    source: str,
    name: str,
    operands: int,
    sizes: Sequence[int],
    threads: int,
) -> Launch:
    """The operands go in as bytes, so that one compiled kernel serves every shape."""
    pointers = [dense((0,), DataType.UINT8)] * operands
    kernel = compile(source, name, [*pointers, *[DataType.INT64] * len(sizes)])
    operation = kernel.prepare(*sizes, grid=-(-threads // THREADS), block=THREADS)
    return partial(operation.task, workspace=None, alpha=1.0, beta=0.0)
