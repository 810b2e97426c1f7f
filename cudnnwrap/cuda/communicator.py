"""The communicator of a card: NCCL.

NCCL wants each collective captured by all ranks or by none, and a graph launched together with
the graphs that were captured with it. Ranks whose batches differ compile at different times, so
they meet on the host before each launch and settle what to launch.
"""

import ctypes
import itertools
import sys
import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from cudnnwrap.base.errors import DeviceError, LibraryError
from cudnnwrap.cuda.bindings import driver, nccl
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.collective_watch import CollectiveWatch
from cudnnwrap.cuda.context import Context
from cudnnwrap.library.composite import in_sequence
from cudnnwrap.library.handles.communicator import Collective, Communicator
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.ranks import JointTask, Ranks, current_ranks
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Stream, Task

_MOST_CAPTURES = 32
_serials = itertools.count(1)


def own_card() -> int:
    """That of the local rank, unless the launcher shows each rank only its own."""
    ranks = current_ranks()
    if not ranks.local_rank:
        return 0
    cu = driver.Checked(driver.import_driver())
    try:
        cu.cuInit(0)
        count = cu.cuDeviceGetCount()
    except LibraryError:
        return 0  # opening it says what is wrong
    if 1 < count <= ranks.local_rank:
        raise DeviceError(
            f"{ranks.local_size} ranks run on a machine with {count} cards; "
            "start one rank for each card"
        )
    return ranks.local_rank if count > 1 else 0


class CudaCommunicator(Communicator):
    library = "NCCL"

    def __init__(self, runtime: Runtime, context: Context) -> None:
        super().__init__(runtime)
        self._context, self._native = context, ctypes.c_void_p()
        self.launchers = weakref.WeakSet[_Launcher]()
        self.already_met = 0
        """For how many of the coming collectives."""
        self._watch: CollectiveWatch | None = None

    def _connect(self, ranks: Ranks) -> None:
        self._nccl = library = Library(nccl.TABLE)
        self._context.bind()
        name = nccl.UniqueId()
        if not ranks.rank:
            library.ncclGetUniqueId(name)
        name = nccl.UniqueId.from_buffer_copy(ranks.gather(bytes(name), "the start of NCCL")[0])
        if ranks.size > 1 and self._watch is None:
            self._watch = CollectiveWatch(ranks, self._context)
        try:
            with self.waiting("the start of NCCL"):
                library.ncclCommInitRank(native := ctypes.c_void_p(), ranks.size, name, ranks.rank)
        except LibraryError as error:
            if error.status != nccl.Result.InvalidUsage:
                raise
            raise LibraryError(
                f"{error}; each rank needs a card of its own: start one rank for each card, and "
                "call cw.distributed.init() before making any handler, tensor or layer",
                error.status,
            ) from None
        self._native = native

    def task(self, call: Collective, source: Buffer, target: Buffer) -> Task:
        library, count = self._nccl, call.x.nbytes // call.unit.itemsize
        if call.name == "all_reduce":
            function, details = (
                library.ncclAllReduce,
                [nccl.Reduction[call.mode.name.title()].value],
            )
        elif call.name == "broadcast":
            function, details = library.ncclBroadcast, [call.root]
        else:
            function, details = library.ncclAllGather, []
        unit = nccl.Type[call.unit.name.capitalize()]
        arguments = source.address, target.address, count, unit, *details, self._native
        return _Enqueue(self, str(call), lambda stream: function(*arguments, stream.handle))

    def meet(self, purpose: str, graph: int = 0, content: int = 0) -> list[tuple[int, int]]:
        self._nccl.ncclCommGetAsyncError(self._native, status := ctypes.c_int())
        if status.value:
            reason = nccl.explain(self._nccl, status.value)
            raise LibraryError(f"an earlier collective failed: {reason}", status.value)
        return current_ranks().meet(purpose, graph, content)

    def waiting(self, purpose: str) -> AbstractContextManager[None]:
        """For a call of NCCL that may block until the other ranks make theirs."""
        return self._watch.waiting(purpose) if self._watch else nullcontext()

    def launch(self, task: Task, stream: Stream, purpose: str) -> None:
        if self._watch:
            self._watch.launch(task, stream, purpose)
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
                self._ranks.meet(purpose := "the closing of its handler")
                self._context.bind()
                with self.waiting(purpose):
                    self._nccl.ncclCommDestroy(native)
        finally:
            if self._watch:
                self._watch.close()


class _Enqueue(JointTask):
    def __init__(self, communicator: CudaCommunicator, purpose: str, native_call: Task) -> None:
        self.communicator, self.purpose, self._native_call = communicator, purpose, native_call

    def __call__(self, stream: Stream) -> None:
        if self.communicator.already_met:
            self.communicator.already_met -= 1
        else:
            self.communicator.meet(self.purpose)
        self.communicator.launch(self._native_call, stream, self.purpose)

    def launcher(self, tasks: Sequence[Task], chain: Callable[[], Task]) -> Task:
        self.communicator.launchers.add(launcher := _Launcher(self.communicator, tasks, chain))
        return launcher


class _Launcher:
    """Captures its tasks once for each company of graphs in which it is launched."""

    def __init__(
        self, communicator: CudaCommunicator, tasks: Sequence[Task], chain: Callable[[], Task]
    ) -> None:
        self._communicator, self._chain, self._one_by_one = communicator, chain, in_sequence(tasks)
        self._purposes = [task.purpose for task in tasks if isinstance(task, _Enqueue)]
        self._content = zlib.crc32(" ".join(self._purposes).encode()) + 1
        self._serial = next(_serials)
        self.captures: dict[tuple[int, ...], Task] = {}

    def __call__(self, stream: Stream) -> None:
        if len(self.captures) > _MOST_CAPTURES:  # under a new number, the others capture anew too
            self._serial, self.captures = next(_serials), {}
        communicator = self._communicator
        company, contents = zip(*communicator.meet(self._purposes[0], self._serial, self._content))
        try:
            if len(set(contents)) > 1:  # a rank has no such graph yet
                communicator.already_met = 1
                return self._one_by_one(stream)
            if company not in self.captures:
                communicator.already_met = len(self._purposes)
                self.captures[company] = self._chain()
            return communicator.launch(self.captures[company], stream, self._purposes[0])
        finally:
            communicator.already_met = 0
