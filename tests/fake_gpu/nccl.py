"""NCCL. Each rank is a process with a fake GPU of its own, and they exchange files in a folder."""

import itertools
import os
import pickle
import shutil
import tempfile
import threading
import time
import weakref
from ctypes import POINTER, Structure, c_int, c_size_t, c_ubyte, c_void_p
from pathlib import Path

import numpy as np

from tests.fake_gpu.ledger import Refused, require
from tests.fake_gpu.library import Library, entry
from tests.fake_gpu.numerics import BFLOAT16

_COMMUNICATOR = "nccl communicator"
_INVALID_ARGUMENT, _INVALID_USAGE, _REMOTE_ERROR = 4, 5, 6
_TYPES = dict(enumerate(map(np.dtype, ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"))))
_TYPES[9] = BFLOAT16
_REDUCTIONS = dict(enumerate((np.add, np.multiply, np.maximum, np.minimum)))
_PATIENCE = 120


class UniqueId(Structure):
    _fields_ = (("internal", c_ubyte * 128),)


class Clique:
    """One rank's end of a communicator."""

    def __init__(self, folder: Path, size: int, rank: int) -> None:
        self.folder, self.size, self.rank, self.rounds = folder, size, rank, 0
        self.captures, self.captured = itertools.count(1), weakref.WeakSet()
        self.open = True

    def exchange(self, message) -> list:
        """Every rank's message of this round."""
        paths = [self.folder / f"{self.rounds}.{rank}" for rank in range(self.size)]
        self.rounds += 1
        (draft := paths[self.rank].with_suffix(f".draft{self.rank}")).write_bytes(
            pickle.dumps(message)
        )
        draft.rename(paths[self.rank])
        deadline = time.monotonic() + _PATIENCE
        while not all(path.exists() for path in paths):
            require(time.monotonic() < deadline, _REMOTE_ERROR, "a rank never came: a hang")
            time.sleep(0.001)
        return [pickle.loads(path.read_bytes()) for path in paths]

    def collect(self, call, capture: int | None, sent: np.ndarray) -> np.ndarray:
        """Every rank's values. All must launch it plainly, or from graphs captured together."""
        calls, captures, values = zip(*self.exchange((call, capture, sent.copy())))
        require(set(calls) == {call}, _INVALID_USAGE, f"the ranks' calls differ: {calls}")
        uniform = set(captures) == {capture}
        require(uniform, _INVALID_USAGE, f"the ranks' captures differ: {captures}")
        return np.stack(values)

    def is_awaited(self) -> bool:
        return any((self.folder / f"{self.rounds}.{rank}").exists() for rank in range(self.size))


class Nccl(Library):
    INTERNAL_ERROR, EXECUTION_FAILED = 3, 1
    async_error = 0
    """A test sets this to plant a failure of the network."""

    def __getitem__(self, name: str):  # the real ncclGetLastError needs no GPU
        return self._real[name] if name == "ncclGetLastError" else super().__getitem__(name)

    @entry(POINTER(UniqueId))
    def ncclGetUniqueId(self, result):
        # A real one holds a socket's address, with zeros in it.
        name = (b"\0" + os.fsencode(tempfile.mkdtemp(prefix="nccl"))).ljust(128, b"\0")
        result[0] = UniqueId.from_buffer_copy(name)

    @entry(POINTER(c_void_p), c_int, UniqueId, c_int)
    def ncclCommInitRank(self, result, size, name, rank):
        self._ledger.need_context()
        self._scheduler.unsafe_call()
        require(0 <= rank < size, _INVALID_ARGUMENT, f"rank {rank} of {size}")
        folder = os.fsdecode(bytes(name).strip(b"\0"))
        require(os.path.isdir(folder), _INVALID_ARGUMENT, "the id is not from ncclGetUniqueId")
        clique = Clique(Path(folder), size, rank)
        sizes, gpus = zip(*clique.exchange((size, os.environ.get("CUDA_VISIBLE_DEVICES"))))
        require(set(sizes) == {size}, _INVALID_ARGUMENT, "the ranks differ in their count")
        if len(set(gpus)) < size:
            raise Refused(_INVALID_USAGE)
        result[0] = self._ledger.add(_COMMUNICATOR, clique)
        if size > 1:
            threading.Thread(target=self._serve, args=[clique], daemon=True).start()

    def _serve(self, clique: Clique) -> None:
        """Run pending work unasked, as a real GPU does, since another rank may wait for it."""
        while clique.open:
            if clique.is_awaited():
                self._ledger.call("the GPU's own progress", self._scheduler.drain, 0)
            time.sleep(0.002)

    @entry(c_void_p, POINTER(c_int))
    def ncclCommGetAsyncError(self, communicator, result):
        self._ledger.get(_COMMUNICATOR, communicator, _INVALID_ARGUMENT)
        result[0] = self.async_error

    @entry(c_void_p)
    def ncclCommDestroy(self, communicator):
        self._ledger.need_context()
        self._scheduler.releasing_call()
        clique = self._ledger.get(_COMMUNICATOR, communicator, _INVALID_ARGUMENT)
        require(not clique.captured, _INVALID_USAGE, "a graph still holds a collective: a hang")
        self._ledger.remove(_COMMUNICATOR, communicator)
        clique.open = False
        same = clique.exchange("destroy") == ["destroy"] * clique.size
        require(same, _INVALID_USAGE, "the other ranks go on: a hang")
        (clique.folder / f"gone.{clique.rank}").touch()
        if len(list(clique.folder.glob("gone.*"))) == clique.size:
            shutil.rmtree(clique.folder, ignore_errors=True)

    @entry(c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
    def ncclAllReduce(self, source, target, count, kind, op, communicator, stream):
        require(op in _REDUCTIONS, _INVALID_ARGUMENT, f"the reduction {op}")
        call = "all_reduce", count, kind, op
        self._collective(call, source, target, _REDUCTIONS[op].reduce, communicator, stream)

    @entry(c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
    def ncclBroadcast(self, source, target, count, kind, root, communicator, stream):
        size = self._ledger.get(_COMMUNICATOR, communicator, _INVALID_ARGUMENT).size
        require(0 <= root < size, _INVALID_ARGUMENT, f"root {root} of {size}")
        call = "broadcast", count, kind, root
        self._collective(call, source, target, lambda parts: parts[root], communicator, stream)

    @entry(c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p)
    def ncclAllGather(self, source, target, count, kind, communicator, stream):
        call = "all_gather", count, kind
        self._collective(call, source, target, np.concatenate, communicator, stream)

    def _collective(self, call, source, target, combine, communicator, handle) -> None:
        self._ledger.need_context()
        clique = self._ledger.get(_COMMUNICATOR, communicator, _INVALID_ARGUMENT)
        stream, (name, count, kind, *_) = self._scheduler.stream(handle), call
        require(kind in _TYPES, _INVALID_ARGUMENT, f"the data type {kind}")
        dtype, gathers = _TYPES[kind], name == "all_gather"
        parts = clique.size if gathers else 1

        def views() -> tuple[np.ndarray, np.ndarray]:
            return (
                self._memory.array(source, dtype, [count], [1], "the send buffer"),
                self._memory.array(target, dtype, [count * parts], [1], "the receive buffer"),
            )

        in_place = source == target + gathers * clique.rank * count * dtype.itemsize
        apart = not np.shares_memory(*views())
        require(in_place or apart, _INVALID_ARGUMENT, "the buffers overlap, and are not in place")
        capture = next(clique.captures) if stream.capture else None

        def work() -> None:
            sent, received = views()
            received[:] = combine(clique.collect(call, capture, sent))

        if capture:
            clique.captured.add(work)
        self._scheduler.enqueue(stream, name, work)
