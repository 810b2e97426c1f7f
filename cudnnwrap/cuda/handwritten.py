"""Launches scatter, the scans and the sort, whose points depend on each other."""

from collections.abc import Callable, Sequence

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen import cumsum, sort
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.cuda.codegen.recurrence import render as render_recurrence
from cudnnwrap.cuda.codegen.scatter import render as render_scatter
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.calls.kernels import ArgsortCall, CumsumCall, RecurrenceCall, ScatterCall
from cudnnwrap.library.compound import CallOperation, in_sequence
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.raw import Parameter, RawKernel
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.pool import padded
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

Compile = Callable[[str, str, Sequence[Parameter]], RawKernel]


def scatter(runtime: Runtime, compile: Compile, call: ScatterCall) -> Operation:
    source, threads = render_scatter(call, runtime.options.deterministic)
    launch = _prepare(compile, source, "scatter", 3, call.sizes, threads)
    return _Scatter(launch, call)


def recurrence(compile: Compile, call: RecurrenceCall) -> Operation:
    operands, (outer, length, inner) = call.operands, call.a.shape
    source, lines = render_recurrence("".join(operands)[:-1], call.a.dtype), outer * inner
    launch = _prepare(compile, source, "scan", len(operands), [lines, length, inner], lines)
    return _Launch(launch, call)


class BlockScan(CallOperation):
    """One launch, or else one before and one after the cumsum of its segments' totals."""

    method = "scan"

    def __init__(
        self, runtime: Runtime, compile: Compile, call: CumsumCall, multiprocessors: int
    ) -> None:
        super().__init__(runtime, call)
        (outer, _, inner), dtype = call.x.shape, call.x.dtype
        scan = cumsum.scan_of(call.x.shape, dtype, multiprocessors)

        def prepare(only_totals: bool) -> Operation:
            numbers = [only_totals, *scan.numbers]
            return _prepare(compile, scan.source, "scan", 3, numbers, scan.threads)

        self._last, self.launches = prepare(only_totals=False), 1
        self._before: tuple[Operation, Operation] | None = None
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
            return self._last.task([x, x, y], None, 1.0, 0.0)
        assert workspace
        first, middle = self._before
        totals, scanned = workspace, workspace.slice(self._total_bytes)
        rest = workspace.slice(2 * self._total_bytes) if middle.workspace_size else None
        return in_sequence(
            [
                first.task([x, x, totals], None, 1.0, 0.0),
                middle.task([totals, scanned], rest, 1.0, 0.0),
                self._last.task([x, scanned, y], None, 1.0, 0.0),
            ]
        )


class MergeSort(CallOperation):
    """One launch sorts tiles. Each further one merges pairs of sorted runs.

    Keys and indices go back and forth between two buffers each: the output and three of scratch.
    """

    method = "merge sort"

    def __init__(self, runtime: Runtime, compile: Compile, call: ArgsortCall) -> None:
        super().__init__(runtime, call)
        dtype, size, length = call.x.dtype, call.x.size, call.x.shape[-1]
        rows, width = size // length, min(1 << (length - 1).bit_length(), sort.TILE)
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
            return self._tiles.task([x, indices, indices], None, 1.0, 0.0)
        assert workspace
        keys, other_keys, other_indices = (workspace.slice(n * self._key_bytes) for n in range(3))
        source, target = [keys, indices], [other_keys, other_indices]
        if len(self._merges) % 2:  # so that the last merge writes the output
            source, target = target, source
        tasks = [self._tiles.task([x, *source], None, 1.0, 0.0)]
        for merge in self._merges:
            tasks.append(merge.task([*source, *target], None, 1.0, 0.0))
            source, target = target, source
        return in_sequence(tasks)


def _prepare(
    compile: Compile,
    source: str,
    name: str,
    operands: int,
    sizes: Sequence[int],
    threads: int,
) -> Operation:
    """The operands go in as bytes, so that one compiled kernel serves every shape."""
    pointers = [dense((0,), DataType.UINT8)] * operands
    kernel = compile(source, name, [*pointers, *[DataType.INT64] * len(sizes)])
    return kernel.prepare(*sizes, grid=-(-threads // THREADS), block=THREADS)


class _Launch(Operation):
    """A raw kernel under the operands' real layouts."""

    default_beta = None

    def __init__(self, kernel: Operation, call: CallSpec) -> None:
        super().__init__(kernel.runtime, call.name, call.operands)
        self._kernel, self.method, self.launches = kernel, kernel.method, 1

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        return self._kernel.task(buffers, workspace, alpha, beta)


class _Scatter(_Launch):
    """It first sets the output to the initial values, or else to zeros."""

    def __init__(self, kernel: Operation, call: CallSpec) -> None:
        super().__init__(kernel, call)
        self.launches = 2

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        indices, values, *initial, out = buffers
        launch = super().task([indices, values, out], workspace, alpha, beta)
        target, nbytes, memory = out.address, self.output.nbytes, self.runtime.memory
        if not initial:
            return in_sequence([lambda stream: memory.fill(target, b"\0", nbytes, stream), launch])
        source = initial[0].address
        return in_sequence([lambda stream: memory.copy(target, source, nbytes, stream), launch])
