"""The ledger of calls, live objects, violations, and the state of the primary context."""

import _thread
import gc
import itertools
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from tests.fake_gpu.card import Card


class Result(IntEnum):
    """CUresult, from cuda.h."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    CONTEXT_IS_DESTROYED = 709
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_MERGE = 902
    STREAM_CAPTURE_UNMATCHED = 903
    STREAM_CAPTURE_UNJOINED = 904
    STREAM_CAPTURE_ISOLATION = 905
    STREAM_CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    STREAM_CAPTURE_WRONG_THREAD = 908
    UNKNOWN = 999


class Refused(Exception):
    """Ends a call with a status. With a `violation`, the caller did something illegal."""

    def __init__(self, status: int, violation: str | None = None) -> None:
        self.status, self.violation = status, violation


def require(condition: object, status: int, violation: str) -> None:
    if not condition:
        raise Refused(status, violation)


class Violations(list[str]):
    """Tells `listener` of each one as it happens."""

    listener: Callable[[str], object] | None = None

    def append(self, violation: str) -> None:
        super().append(violation)
        if self.listener:
            self.listener(violation)


@dataclass
class _Entry:
    kind: str
    value: object
    lost: bool | None
    """Whether it was destroyed with the context. None for an object on the host."""


_handles = itertools.count(0x1000, 0x10)  # never reused, so a stale one is always recognised
_lock = threading.RLock()  # for all devices, since they share the kernels' runtime


class Ledger:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.calls, self.executed = Counter(), Counter()
        self.violations = Violations()
        self.planted: dict[tuple[str, int], int | None] = {}
        self.should_fail: Callable[[str], bool] = lambda name: False
        self.before_call: Callable[[str], object] = lambda name: None
        self.retained = 0
        """The reference count of the primary context."""
        self.thread = threading.local()
        self.fault: Result | None = None
        """A fault on the device is sticky: every later call that needs a context returns it."""
        self._objects: dict[int, _Entry] = {}

    def call(self, name: str, body: Callable[[], object], failure: int) -> tuple[int, object]:
        """Run one native call, and return its status and result."""
        self.before_call(name)  # outside the lock, so that a hang stops no other thread
        with _lock:
            # No finalizer can run in the middle of a real call, so none may in the middle of ours.
            collecting = gc.isenabled()
            gc.disable()
            try:
                self.calls[name] += 1
                if (key := (name, self.calls[name])) in self.planted:
                    return self.planted.pop(key) or failure, None
                return (failure, None) if self.should_fail(name) else (0, body())
            except Refused as refusal:
                if refusal.violation:
                    self.violations.append(f"{name}: {refusal.violation}")
                return refusal.status, None
            finally:
                if collecting:
                    gc.enable()

    def answer_c(self, name: str, function: Callable[[], int], failure: int) -> int:
        """The status for a caller in C, to which no exception can cross."""
        try:
            return function()
        except KeyboardInterrupt:  # raise it again once the call has returned
            threading.Timer(0.01, _thread.interrupt_main).start()
        except Exception:
            self.violations.append(f"{name}: the fake GPU broke:\n{traceback.format_exc()}")
        return failure

    def need_context(self) -> None:
        current = getattr(self.thread, "context", 0)
        require(current, Result.INVALID_CONTEXT, "no context is current in this thread")
        require(self.retained, Result.CONTEXT_IS_DESTROYED, "the context has been released")
        self.check_fault()

    def check_fault(self) -> None:
        if self.fault:
            raise Refused(self.fault)

    def lose_context(self) -> None:
        """What was left in the context becomes unusable, and still counts as leaked."""
        for entry in self._objects.values():
            if entry.lost is not None:
                entry.lost = True

    def add(self, kind: str, value: object, handle: int = 0, on_host: bool = False) -> int:
        handle = handle or next(_handles)
        self._objects[handle] = _Entry(kind, value, None if on_host else False)
        return handle

    def get(self, kind: str, handle: int | None, status: int = Result.INVALID_HANDLE):
        entry = self._objects.get(handle)
        if entry is None or entry.kind != kind:
            raise Refused(status, f"{handle or 0:#x} is not a live {kind}")
        require(not entry.lost, status, f"this {kind} went down with its context")
        return entry.value

    def remove(self, kind: str, handle: int | None, status: int = Result.INVALID_HANDLE):
        value = self.get(kind, handle, status)
        del self._objects[handle]
        return value

    def live(self) -> Counter[str]:
        with _lock:
            kinds = Counter(entry.kind for entry in list(self._objects.values()))
            return kinds + Counter(context=self.retained)
