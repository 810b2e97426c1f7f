"""The communicator of the CPU: collectives on host memory, through MPI."""

from collections.abc import Callable, Iterator

from cudnnwrap.base.descriptors import Array
from cudnnwrap.library.calls.collectives import AllGather, AllReduce, BroadcastFromRoot, Collective
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.communicator import Communicator
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.ranks import Ranks, current_ranks
from cudnnwrap.runtime.stream import Task


class CpuCommunicator(Communicator):
    library = "MPI"

    def _connect(self, ranks: Ranks) -> None:
        """MPI has connected the ranks already."""

    @implements(AllReduce)
    def _all_reduce(self, call: AllReduce) -> Iterator[Operation]:
        yield self._on_arrays(call, lambda ranks, x, y: ranks.all_reduce(x, y, call.mode))

    @implements(AllGather)
    def _all_gather(self, call: AllGather) -> Iterator[Operation]:
        yield self._on_arrays(call, lambda ranks, x, y: ranks.all_gather(x, y))

    @implements(BroadcastFromRoot)
    def _broadcast(self, call: BroadcastFromRoot) -> Iterator[Operation]:
        def broadcast(ranks: Ranks, x: Array, y: Array) -> None:
            if ranks.rank == call.root:
                y[:] = x
            ranks.broadcast(y, call.root)

        yield self._on_arrays(call, broadcast)

    def _on_arrays(
        self, call: Collective, exchange: Callable[[Ranks, Array, Array], None]
    ) -> Operation:
        """An operation that waits for the other ranks, and then calls `exchange` on its buffers."""

        def make_task(source: Buffer, target: Buffer) -> Task:
            ranks, label = current_ranks(), f"{call} on the CPU"
            x = source._host[: call.x.nbytes].view(call.unit.dtype)
            y = target._host[: call.output.nbytes].view(call.unit.dtype)

            def run(stream: object) -> None:
                ranks.rendezvous(label)
                exchange(ranks, x, y)

            return run

        return self._operation(call, make_task)
