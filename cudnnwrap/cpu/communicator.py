"""The communicator of the CPU: collectives on host memory, through MPI."""

from cudnnwrap.library.handles.communicator import Collective, Communicator
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.ranks import Ranks, current_ranks
from cudnnwrap.runtime.stream import Task


class CpuCommunicator(Communicator):
    library = "MPI"

    def _connect(self, ranks: Ranks) -> None:
        """MPI has connected the ranks already."""

    def task(self, call: Collective, source: Buffer, target: Buffer) -> Task:
        ranks, label = current_ranks(), f"{call} on the CPU"
        x = source.host[: call.x.nbytes].view(call.unit.dtype)
        y = target.host[: call.output.nbytes].view(call.unit.dtype)

        def exchange(stream: object) -> None:
            ranks.rendezvous(label)
            if call.name == "all_reduce":
                ranks.all_reduce(x, y, call.mode)
            elif call.name == "all_gather":
                ranks.all_gather(x, y)
            else:
                if ranks.rank == call.root:
                    y[:] = x
                ranks.broadcast(y, call.root)

        return exchange
