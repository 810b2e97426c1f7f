"""Copies and fills, and when each of them makes the host wait."""

import ctypes
from functools import partial

import numpy as np

from tests.fake_gpu.ledger import Result, require
from tests.fake_gpu.memory import PINNED, Memory
from tests.fake_gpu.streams import Scheduler, Stream


class Copies:
    def __init__(self, memory: Memory, scheduler: Scheduler) -> None:
        self._memory, self._scheduler = memory, scheduler

    def copy(self, target: int, source: int, nbytes: int, stream: Stream, direction: str) -> None:
        """`direction` is as in the function's name: D must be CUDA's memory, H may be pageable."""
        if not nbytes:
            return
        require(target and source, Result.INVALID_VALUE, "a null pointer")
        source_home, target_home = self._memory.find(source), self._memory.find(target)
        from_pageable = source_home is None and direction[0] == "H"
        to_pageable = target_home is None and direction[-1] == "H"
        write = partial(self._view, target, nbytes, to_pageable, "the target")
        read = partial(self._view, source, nbytes, from_pageable, "the source")
        write(), read()  # checked now, and again when the copy runs
        require(abs(target - source) >= nbytes, Result.INVALID_VALUE, "the two ranges overlap")
        if stream.capture and (from_pageable or to_pageable):
            stream.capture.refuse(
                Result.STREAM_CAPTURE_UNSUPPORTED, "a graph would keep a pageable address"
            )
        if from_pageable:  # the driver stages it, so the caller may change it at once
            read = read().copy().view
        self._scheduler.enqueue(stream, "copy", lambda: np.copyto(write(), read()))
        within_host = all(not home or home.kind == PINNED for home in (source_home, target_home))
        if (to_pageable or within_host) and not stream.capture:
            self._scheduler.finish(stream)

    def fill(self, target: int, value: int, count: int, stream: Stream, dtype: type) -> None:
        size = np.dtype(dtype).itemsize
        require(target % size == 0, Result.INVALID_VALUE, f"the target is misaligned for {size}")

        def view() -> np.ndarray:
            return self._memory.bytes(target, count * size, "the target").view(dtype)

        if count:
            view()
            element = dtype(value)
            self._scheduler.enqueue(stream, "memset", lambda: view().fill(element))

    def _view(self, address: int, nbytes: int, pageable: bool, what: str) -> np.ndarray:
        if pageable:
            return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)
        return self._memory.bytes(address, nbytes, what)
