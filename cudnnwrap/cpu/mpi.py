"""The ranks that mpiexec or srun has started, through mpi4py."""

import importlib
import os
import sys
import time
from typing import Any

from cudnnwrap.core.descriptors import Array
from cudnnwrap.core.errors import DeviceError, StateError
from cudnnwrap.core.ranks import OutOfStepError, Ranks, ReduceMode

_SIZES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
"""Where MPICH's and Open MPI's launchers, and srun, say how many processes they have started."""
_SECONDS_AWAKE = 0.005
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


def launched_ranks() -> "MpiRanks | None":
    """None for a process that is alone, which then needs no MPI."""
    told = next((int(os.environ[name]) for name in _SIZES if name in os.environ), None)
    if told == 1 or not (told or "PMIX_RANK" in os.environ or "mpi4py.MPI" in sys.modules):
        return None
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"this process is one rank of a job, and MPI cannot be loaded ({error}); install the "
            "mpi extra and, if this machine has no MPI, also: pip install mpich"
        ) from error
    if mpi.COMM_WORLD.size > 1:
        return MpiRanks(mpi)
    if told:
        raise StateError(
            f"{told} processes were started, but {mpi.get_vendor()[0]} sees each one alone; use "
            "the mpiexec of the MPI that mpi4py loads, or give srun --mpi=pmi2 or --mpi=pmix"
        )
    return None


class MpiRanks(Ranks):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._all = mpi, mpi.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank, self.size = self._all.rank, self._all.size
        local = self._all.Split_type(mpi.COMM_TYPE_SHARED, self.rank)
        self.local_rank, self.local_size = local.rank, local.size
        known = hasattr(os, "sched_getaffinity")
        own = os.sched_getaffinity(0) if known else set(range(os.cpu_count() or 1))
        self.cores = max(len(own) // sum(bool(own & other) for other in local.allgather(own)), 1)
        """This rank's share of the cores that it may use."""
        local.Free()
        self._unfinished: list[Any] = []

    def all_reduce(self, source: Array, target: Array, mode: ReduceMode) -> None:
        sent = self._mpi.IN_PLACE if source.ctypes.data == target.ctypes.data else source
        self._wait(self._all.Iallreduce(sent, target, getattr(self._mpi, mode.name)))

    def broadcast(self, array: Array, root: int) -> None:
        self._wait(self._all.Ibcast(array, root))

    def all_gather(self, source: Array, target: Array, patient: bool = False) -> None:
        self._wait(self._all.Iallgather(source, target), patient)

    def _wait(self, request: Any, patient: bool = False) -> None:
        """MPI's own wait would spin on a core that a slower rank may need, and ignore Ctrl-C."""
        self._unfinished.append(request)  # it holds the arrays, even if we are interrupted
        started = time.perf_counter()
        while not request.Test():
            if patient and (waited := time.perf_counter() - started) > _SECONDS_AWAKE:
                time.sleep(min(waited / 100, 0.005))
            else:
                _give_way()
        self._unfinished.pop()

    def leave(self) -> None:
        """Until all have ended, tell any rank that still wants this one that it has gone."""
        while not self._mpi.Is_finalized():
            try:
                self.meet("the end of its program")
            except OutOfStepError:
                continue
            return

    def abort(self, status: int) -> None:
        self._mpi.COMM_WORLD.Abort(status)
