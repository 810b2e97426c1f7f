"""What the libraries share: C entry points in front of Python methods."""

import ctypes
import re

from tests.fake_gpu import libcuda
from tests.fake_gpu.ledger import Ledger, Result
from tests.fake_gpu.memory import Memory
from tests.fake_gpu.streams import Scheduler

_HARMLESS = re.compile("Version|Property|String|StatusName")


def entry(*prototype: type):
    """Declares a method as the C function of its name, with these parameters."""

    def declare(method):
        method.prototype = ctypes.CFUNCTYPE(ctypes.c_int, *prototype)
        return method

    return declare


class Library:
    """Indexed by a function's name, like a `ctypes.CDLL`.

    Calls cross a real C boundary, so a caller's wrong signature has its real effect.
    """

    INTERNAL_ERROR: int
    EXECUTION_FAILED: int
    """What the library makes of an error from the driver."""

    def __init__(self, real: ctypes.CDLL, ledger: Ledger, memory: Memory, scheduler: Scheduler):
        self._real, self._ledger, self._memory, self._scheduler = real, ledger, memory, scheduler
        self._originals = {}

    def __getitem__(self, name: str):
        if hasattr(self, name):
            return getattr(self, name).prototype(lambda *arguments: self._call(name, arguments))
        if _HARMLESS.search(name):
            return self._real[name]
        raise NotImplementedError(f"the fake GPU has no {name}")

    def _call(self, name: str, arguments: tuple) -> int:
        def body():
            libcuda.show_to_libraries(self._ledger.card)
            return getattr(self, name)(*arguments)

        def counted() -> int:
            status, result = self._ledger.call(name, body, self.INTERNAL_ERROR)
            return self.EXECUTION_FAILED if isinstance(status, Result) else status or result or 0

        return self._ledger.answer_c(name, counted, self.INTERNAL_ERROR)

    def _original(self, name: str, like: str | None = None):
        """The real function, with the prototype declared here for it or for `like`."""
        if name not in self._originals:
            self._originals[name] = getattr(self, like or name).prototype((name, self._real))
        return self._originals[name]
