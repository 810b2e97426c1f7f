"""The communicator of a GPU: NCCL.

NCCL wants each collective captured by all ranks or by none, and a graph launched together with the
graphs that were captured with it. Ranks whose batches differ compile at different times, so they
hold a rendezvous on the host before each launch, and agree on what to launch.
"""

import ctypes
import itertools
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from cudnnwrap.base.errors import DeviceError, LibraryError
from cudnnwrap.cuda.bindings import driver, nccl
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.collective_watch import CollectiveWatch
from cudnnwrap.cuda.context import Context
from cudnnwrap.library.calls.collectives import AllGather, AllReduce, BroadcastFromRoot, Collective
from cudnnwrap.library.compound import in_sequence
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.communicator import Communicator
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.ranks import CollectiveTask, Ranks, current_ranks
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Stream, Task

_MAX_CAPTURES = 32
"""Bounds the CUDA graphs that one launcher holds."""
_serials = itertools.count(1)


def local_gpu_index() -> int:
    """Return the index of the local rank's GPU, or 0 if the launcher shows each rank only one."""
    ranks = current_ranks()
    if not ranks.local_rank:
        return 0
    cu = driver.Checked(driver.import_driver())
    try:
        cu.cuInit(0)
        count = cu.cuDeviceGetCount()
    except LibraryError:
        return 0  # opening GPU 0 then reports the cause
    if 1 < count <= ranks.local_rank:
        raise DeviceError(
            f"{ranks.local_size} ranks run on a machine with {count} GPUs; "
            "start one rank for each GPU"
        )
    return ranks.local_rank if count > 1 else 0


class CudaCommunicator(Communicator):
    library = "NCCL"

    def __init__(self, runtime: Runtime, context: Context) -> None:
        super().__init__(runtime)
        self._context, self._native = context, ctypes.c_void_p()
        self.launchers = weakref.WeakSet[_GraphLauncher]()
        self.rendezvous_to_skip = 0
        """How many of the coming collectives the rendezvous of their graph has covered."""
        self._watch: CollectiveWatch | None = None

    def _connect(self, ranks: Ranks) -> None:
        self._nccl = library = Library(nccl.TABLE)
        self._context.bind()
        unique_id, native = nccl.NcclUniqueId(), ctypes.c_void_p()
        if ranks.rank == 0:
            library.ncclGetUniqueId(unique_id)
        of_rank_0 = ranks.gather(bytes(unique_id), "the start of NCCL")[0]
        unique_id = nccl.NcclUniqueId.from_buffer_copy(of_rank_0)
        if ranks.size > 1 and self._watch is None:
            self._watch = CollectiveWatch(ranks, self._context)
        try:
            with self.waiting("the start of NCCL"):
                library.ncclCommInitRank(native, ranks.size, unique_id, ranks.rank)
        except LibraryError as error:
            if error.status != nccl.NcclResult.InvalidUsage:
                raise
            raise LibraryError(
                f"{error}; each rank needs a GPU of its own: start one rank for each GPU, and "
                "call cw.distributed.init() before making any handler, tensor or layer",
                error.status,
            ) from None
        self._native = native

    @implements(AllReduce)
    def _all_reduce(self, call: AllReduce) -> Iterator[Operation]:
        yield self._on_nccl(call, self._nccl.ncclAllReduce, nccl.NcclRedOp[call.mode.name.title()])

    @implements(BroadcastFromRoot)
    def _broadcast(self, call: BroadcastFromRoot) -> Iterator[Operation]:
        yield self._on_nccl(call, self._nccl.ncclBroadcast, call.root)

    @implements(AllGather)
    def _all_gather(self, call: AllGather) -> Iterator[Operation]:
        yield self._on_nccl(call, self._nccl.ncclAllGather)

    def _on_nccl(
        self, call: Collective, function: Callable[..., None], *settings: int
    ) -> Operation:
        """An operation on an NCCL function, which takes `settings` after the elements' type."""
        count = call.x.nbytes // call.unit.itemsize
        unit = nccl.NcclDataType[call.unit.name.capitalize()]

        def make_task(source: Buffer, target: Buffer) -> Task:
            arguments = source.address, target.address, count, unit, *settings, self._native
            return _NcclTask(self, str(call), lambda stream: function(*arguments, stream.handle))

        return self._operation(call, make_task)

    def rendezvous(self, label: str, graph: int = 0, checksum: int = 0) -> list[tuple[int, int]]:
        """Raise if an earlier collective has failed; or else wait for the other ranks."""
        status = ctypes.c_int()
        self._nccl.ncclCommGetAsyncError(self._native, status)
        if status.value:
            reason = nccl.explain(self._nccl, status.value)
            raise LibraryError(f"an earlier collective failed: {reason}", status.value)
        return current_ranks().rendezvous(label, graph, checksum)

    def waiting(self, label: str) -> AbstractContextManager[None]:
        """Apply the timeout to a call of NCCL that may block until the other ranks make theirs."""
        return self._watch.waiting(label) if self._watch else nullcontext()

    def launch(self, task: Task, stream: Stream, label: str) -> None:
        if self._watch:
            self._watch.launch(task, stream, label)
        else:
            task(stream)

    def close(self) -> None:
        super().close()
        for launcher in self.launchers:  # NCCL would wait for these graphs to be destroyed
            launcher.captures.clear()
        native, self._native = self._native, ctypes.c_void_p()
        # Destroying waits for the other ranks, which know nothing of an exception on this one.
        try:
            if native and self._ranks and (self._ranks.size == 1 or sys.exception() is None):
                label = "the closing of its handler"
                self._ranks.rendezvous(label)
                self._context.bind()
                with self.waiting(label):
                    self._nccl.ncclCommDestroy(native)
        finally:
            if self._watch:
                self._watch.close()


class _NcclTask(CollectiveTask):
    """Enqueues one collective, after a rendezvous."""

    def __init__(self, communicator: CudaCommunicator, label: str, native_call: Task) -> None:
        self.communicator, self.label, self._native_call = communicator, label, native_call

    def __call__(self, stream: Stream) -> None:
        if self.communicator.rendezvous_to_skip:
            self.communicator.rendezvous_to_skip -= 1
        else:
            self.communicator.rendezvous(self.label)
        self.communicator.launch(self._native_call, stream, self.label)

    def launcher(self, tasks: Sequence[Task], build_graph: Callable[[], Task]) -> Task:
        launcher = _GraphLauncher(self.communicator, tasks, build_graph)
        self.communicator.launchers.add(launcher)
        return launcher


class _GraphLauncher:
    """Replays a graph that holds collectives.

    It captures the tasks once for each combination of the ranks' launchers that it runs with. The
    ranks' serial numbers identify that combination.
    """

    def __init__(
        self, communicator: CudaCommunicator, tasks: Sequence[Task], build_graph: Callable[[], Task]
    ) -> None:
        self._communicator, self._build_graph = communicator, build_graph
        self._one_by_one = in_sequence(tasks)
        self._labels = [task.label for task in tasks if isinstance(task, _NcclTask)]
        self._checksum = zlib.crc32(" ".join(self._labels).encode()) + 1
        """Identifies the collectives. It is never 0, which is what a rank with no graph sends."""
        self._serial = next(_serials)
        self.captures: dict[tuple[int, ...], Task] = {}

    def __call__(self, stream: Stream) -> None:
        if len(self.captures) > _MAX_CAPTURES:  # a new serial makes the others capture anew too
            self._serial, self.captures = next(_serials), {}
        communicator = self._communicator
        answers = communicator.rendezvous(self._labels[0], self._serial, self._checksum)
        serials, checksums = zip(*answers)
        try:
            if len(set(checksums)) > 1:  # a rank has no such graph yet
                communicator.rendezvous_to_skip = 1
                return self._one_by_one(stream)
            if serials not in self.captures:
                communicator.rendezvous_to_skip = len(self._labels)
                self.captures[serials] = self._build_graph()
            return communicator.launch(self.captures[serials], stream, self._labels[0])
        finally:
            communicator.rendezvous_to_skip = 0
