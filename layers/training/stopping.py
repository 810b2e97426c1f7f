"""Signals that tell a run to stop, put off until its state can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from layers.training.process_group import ProcessGroup

_USUAL_HANDLERS = {
    getattr(signal, name): signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    for name in ("SIGINT", "SIGTERM", "SIGHUP")
    if hasattr(signal, name)
}


class Terminated(SystemExit, KeyboardInterrupt):
    """`fit` has stopped at SIGTERM or SIGHUP, after it saved its checkpoint, if it has one.

    `except KeyboardInterrupt` catches it. Uncaught, it ends Python without a traceback. The exit
    status is `code`, which is 128 plus the signal's number: 143 for SIGTERM.
    """

    code: int

    def __init__(self, code: int) -> None:
        super().__init__(code)


class StopRequest:
    """The number of the signal that has come, or 0."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group, self.signal = process_group, 0

    def agreed(self) -> bool:
        """Whether any rank has had a signal. All ask together, so all stop at the same step."""
        if stop := self._process_group.any(bool(self.signal)):
            self.signal = max(self._process_group.gather(self.signal))
        return stop


@contextmanager
def deferred_signals(process_group: ProcessGroup) -> Iterator[StopRequest]:
    """Notes a signal, and raises when the block ends. The program's own handlers stay in place."""
    request, process = StopRequest(process_group), os.getpid()

    def note(number: int, frame: object) -> None:
        request.signal = request.signal or number
        is_forked = os.getpid() != process
        # A second Ctrl-C acts at once. SIGTERM often comes twice: to the process and its group.
        if is_forked or number == signal.SIGINT:
            signal.signal(number, _USUAL_HANDLERS[number])
        if is_forked:  # nothing in a child would look at the request
            signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n, usual in _USUAL_HANDLERS.items() if is_main and signal.getsignal(n) is usual]
    try:
        for number in taken:
            signal.signal(number, note)
        yield request
    finally:
        for number in taken:
            if signal.getsignal(number) is note:
                signal.signal(number, _USUAL_HANDLERS[number])
    if request.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if request.signal:
        raise Terminated(128 + request.signal)
