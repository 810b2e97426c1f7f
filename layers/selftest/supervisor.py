"""Runs cases in a child process, and starts another after a sticky error, a crash or a hang."""

import dataclasses
import json
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any, Self

import cudnnwrap as cw
from layers.selftest.child import REPLY, Row

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from layers.selftest.child import main; main()"
_GRACE_SECONDS = 30
"""A child ends itself at the time limit, with a traceback. It is killed this much later."""
_MAX_LOG_LINES = 80


class Supervisor:
    """Runs the cases with these `names`, of the `CASES` in the module `table`."""

    def __init__(self, table: str, names: Sequence[str], device: str, time_limit: float) -> None:
        self._table, self._names, self._time_limit = table, list(names), time_limit
        self.device, self.description = device, ""

    def rows(self) -> Generator[Row, None, None]:
        """Yield each case's row as it ends. Raises `cw.DeviceError` if the device won't open."""
        waiting = list(self._names)
        while waiting:
            with _Child(self._table, waiting, self.device, self._time_limit) as child:
                # From now on "auto" is this device, and cannot fall back to the CPU.
                self.device, self.description = child.open()
                while waiting and child.usable:
                    yield child.row(waiting.pop(0))


class _Child:
    """A child process that runs the named cases in order. A thread reads its output."""

    def __init__(self, table: str, names: Sequence[str], device: str, time_limit: float) -> None:
        self._job = {"table": table, "names": names, "device": device, "time_limit": time_limit}
        self._time_limit, self.usable = time_limit, True
        self._replies = queue.SimpleQueue[dict[str, Any]]()
        self._lines: list[str] = []
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="backslashreplace",
            start_new_session=True,  # Ctrl-C is for the parent alone
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        """Queue each reply with what was printed before it. An empty reply marks the end."""
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith(REPLY):
                    self._replies.put({**json.loads(line.removeprefix(REPLY)), "log": self._log()})
                else:
                    self._lines.append(line)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        self._replies.put({})

    def open(self) -> tuple[str, str]:
        """Send the job. Returns the device that the child opened, and its description."""
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:  # it may have died already
            json.dump(self._job, pipe)
        reply = self._reply()
        if "device" in reply:
            return reply["device"], reply["description"]
        problem = reply.get("problem")
        if not problem:
            _, cause, log = self._post_mortem()
            problem = f"{cause}\n{log}"
        raise cw.DeviceError(f"the device {self._job['device']} could not be opened: {problem}")

    def row(self, name: str) -> Row:
        """Wait for the case that is running, and return its row."""
        start = time.perf_counter()
        reply = self._reply()
        if not reply:
            self.usable, seconds = False, time.perf_counter() - start
            result, remark, log = self._post_mortem()
            return Row(name, result, seconds, remark, details=log)
        row, self.usable = Row(**reply["row"]), reply["usable"]
        notes = [row.details.rstrip(), reply["log"]]
        if not self.usable:
            notes.append("This left the device unusable, so later cases ran in a new process.")
        return dataclasses.replace(row, details="\n".join(filter(None, notes)))

    def _reply(self) -> dict[str, Any]:
        """The next reply, which is empty if the child has ended or does not answer."""
        with suppress(queue.Empty):
            return self._replies.get(timeout=self._time_limit + _GRACE_SECONDS)
        return {}

    def _post_mortem(self) -> tuple[str, str, str]:
        """Stop a child that gave no reply. Returns HANG or CRASH, the cause, and its output."""
        status = self._process.poll()
        self._stop()
        log = self._log()
        if status is None or "Timeout (" in log:
            return "HANG", f"no result in {self._time_limit:g} s", log
        if status < 0:
            return "CRASH", signal.strsignal(-status) or f"signal {-status}", log
        return "CRASH", f"exit status {status}", log

    def _log(self) -> str:
        """What the child printed since the last call. Of a long text, the start and the end."""
        lines, self._lines = self._lines, []
        if len(lines) > _MAX_LOG_LINES:
            lines[_MAX_LOG_LINES // 2 : -_MAX_LOG_LINES // 2] = ["...\n"]
        return "".join(lines).strip()

    def _stop(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot die
            self._process.wait(_GRACE_SECONDS)
        self._reader.join(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()
