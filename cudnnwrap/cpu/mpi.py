"""The ranks that mpiexec or srun has started, through mpi4py."""

import faulthandler
import importlib
import math
import os
import signal
import sys
import time
from typing import Any

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.errors import DeviceError, StateError
from cudnnwrap.runtime.ranks import (
    DEFAULT_TIMEOUT,
    OutOfStepError,
    Ranks,
    RankTimeoutError,
    ReduceMode,
)

_SIZE_VARIABLES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
"""Where MPICH's and Open MPI's launchers, and srun, say how many processes they have started."""
_SPIN_SECONDS = 0.005
"""How long a rank polls before it starts to sleep. Ranks that are in step arrive within it."""
_MAX_SLEEP_SECONDS = 0.005
_LONGEST_TIMER = 10**6
"""In seconds; the system's timers may not hold more."""
_SECONDS_TO_FINALIZE = 30
_STDERR = 2
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


def launched_ranks(timeout: float = DEFAULT_TIMEOUT) -> "MpiRanks | None":
    """Start MPI and return the job's ranks, or None for a process that is alone and needs none."""
    sizes = (int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ)
    announced_size = next(sizes, None)
    if announced_size == 1 or not (
        announced_size or "PMIX_RANK" in os.environ or "mpi4py.MPI" in sys.modules
    ):
        return None
    # MPI's start blocks and may hold the GIL. This timer needs none: it prints the stack and exits.
    faulthandler.dump_traceback_later(min(timeout, _LONGEST_TIMER), file=_STDERR, exit=True)
    try:
        return _wait_for_all_ranks_to_call_init(announced_size)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_for_all_ranks_to_call_init(announced_size: int | None) -> "MpiRanks | None":
    """Import mpi4py, which starts MPI. The stack that a timeout prints shows this name."""
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"this process is one rank of a job, and MPI cannot be loaded ({error}); install the "
            "mpi extra and, if this machine has no MPI, also: pip install mpich"
        ) from error
    if mpi.COMM_WORLD.size > 1:
        return MpiRanks(mpi)
    if announced_size:
        raise StateError(
            f"{announced_size} processes were started, but {mpi.get_vendor()[0]} sees each one "
            "alone; use the mpiexec of the MPI that mpi4py loads, or give srun --mpi=pmi2 or "
            "--mpi=pmix"
        )
    return None


class MpiRanks(Ranks):
    """Collectives on host arrays through MPI's non-blocking calls, with a timeout."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._communicator = mpi.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank, self.size = self._communicator.rank, self._communicator.size
        local = self._communicator.Split_type(mpi.COMM_TYPE_SHARED, self.rank)
        self.local_rank, self.local_size = local.rank, local.size
        has_affinity = hasattr(os, "sched_getaffinity")
        own = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))
        sharing_ranks = [other for other in local.allgather(own) if own & other]
        self.cores = max(len(own) // len(sharing_ranks), 1)
        """This rank's share of the cores that it may use."""
        local.Free()
        self._unfinished: list[Any] = []
        self._failure: str | None = None

    def all_reduce(self, source: Array, target: Array, mode: ReduceMode) -> None:
        sent = self._mpi.IN_PLACE if source.ctypes.data == target.ctypes.data else source
        self._wait(self._communicator.Iallreduce, sent, target, getattr(self._mpi, mode.name))

    def broadcast(self, array: Array, root: int) -> None:
        self._wait(self._communicator.Ibcast, array, root)

    def all_gather(self, source: Array, target: Array, may_sleep: bool = False) -> None:
        self._wait(self._communicator.Iallgather, source, target, may_sleep=may_sleep)

    def _wait(self, start: Any, *arguments: object, may_sleep: bool = False) -> None:
        """Start a non-blocking call, and poll until it is done.

        MPI's own wait would spin on a core that a slower rank may need, and ignore Ctrl-C.
        """
        if self._failure:  # a late rank would pair this call with the one that was given up
            raise RankTimeoutError(self._failure)
        request = start(*arguments)
        self._unfinished.append(request)  # it holds the arrays, even if we are interrupted
        started = time.perf_counter()
        while not request.Test():
            if (waited := time.perf_counter() - started) > self.timeout:
                error = self.timeout_error(self._label)
                self._failure = str(error)
                raise error
            if may_sleep and waited > _SPIN_SECONDS:
                time.sleep(min(waited / 100, _MAX_SLEEP_SECONDS))  # adds about 1% to the wait
            else:
                _yield_core()
        self._unfinished.pop()

    def leave(self) -> None:
        """Wait at exit for the other ranks. One that calls a collective meanwhile gets an error."""
        while not self._mpi.Is_finalized():
            try:
                self.rendezvous("the end of its program")
            except OutOfStepError:
                continue
            # MPI_Finalize waits for all ranks again, after Python's threads and timers are gone.
            if hasattr(signal, "alarm") and self.timeout < _LONGEST_TIMER:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(math.ceil(self.timeout) + _SECONDS_TO_FINALIZE)
            return

    def abort(self, status: int) -> None:
        self._mpi.COMM_WORLD.Abort(status)
