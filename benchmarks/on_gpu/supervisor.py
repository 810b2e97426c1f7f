"""Runs one part, copies its output to the log, and ends every process that it started.

It is a process of its own, so that it does all that even when the run itself is killed: the end of
its standard input tells it to stop. It needs Linux and only the standard library.
"""

import contextlib
import ctypes
import itertools
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

PASSED, FAILED, HUNG, STOPPED = 0, 10, 11, 12
_PR_SET_CHILD_SUBREAPER = 36
_LOG_BYTES = 12 << 20  # then the next file starts, since large files are hard to pass on
_POLL_SECONDS = 0.1


class _Log:
    """Copies a part's output to the shared log, with the part's name before each line."""

    def __init__(self, folder: Path, name: str, output: Path) -> None:
        self._folder, self._prefix = folder, f"[{name}] ".encode()
        self._source, self._unfinished = output.open("rb"), b""
        self.last_output_at = time.monotonic()

    def copy(self, last: bool = False) -> None:
        while data := self._source.read(1 << 16):
            self.last_output_at = time.monotonic()
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            self._append(lines)
        if self._unfinished and (last or time.monotonic() - self.last_output_at > 1):
            self._append([self._unfinished])
            self._unfinished = b""

    def _append(self, lines: list[bytes]) -> None:
        paths = (self._folder / f"log-{number}.txt" for number in itertools.count(1))
        path = next(x for x in paths if not x.exists() or x.stat().st_size < _LOG_BYTES)
        with path.open("ab", buffering=0) as log:
            log.write(b"".join(self._prefix + line + b"\n" for line in lines))


def _descendants() -> list[int]:
    """The ids of all processes under this one, parents before their children."""
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(pid))
    found = [os.getpid()]
    for each in found:
        found += children.get(each, [])
    return found[1:]


def _say(output: Path, text: str) -> None:
    with output.open("a") as file:
        print(text, file=file)


def _ask_for_tracebacks(output: Path) -> None:
    """Make each process print its tracebacks, one at a time so that their lines do not mix."""
    deadline = time.monotonic() + 10
    for pid in _descendants():
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
            _say(output, f"\nProcess {pid}: {' '.join(words.split())[:200]}")
            size = before = output.stat().st_size
            os.kill(pid, signal.SIGURG)
            for _ in range(10 if time.monotonic() < deadline else 0):
                time.sleep(_POLL_SECONDS / 2)
                previous, size = size, output.stat().st_size
                if before < size == previous:
                    break


def _end_descendants(output: Path) -> None:
    """Kill all processes under this one, and wait until they and their GPU memory are gone."""
    deadline = time.monotonic() + 15
    while left := _descendants():
        if time.monotonic() > deadline:
            return _say(output, f"The processes {left} are stuck in the kernel, and cannot end")
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS / 5)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def supervise(command: list[str], output: Path, log: _Log, limit: float, patience: float) -> int:
    """Run `command` until it ends, hangs or is stopped. Returns one of the four exit statuses."""
    # Orphans become our children, so that none escapes by starting a session of its own.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # Handlers are not inherited. Without one, the part would ignore the signals that a shell
    # ignores for a background job.
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))

    # The checkout need not be installed, even for a process that runs in another folder.
    paths = [str(Path(__file__).with_name("startup")), os.getcwd(), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "ON_GPU_OUTPUT": str(output),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
    }
    _say(output, f"$ {' '.join(command)}")
    started = time.monotonic()
    with output.open("ab") as file:
        part = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
        )
    while (status := part.poll()) is None:
        told_to_stop = select.select([0], [], [], _POLL_SECONDS)[0] or signals
        log.copy()
        if time.monotonic() - log.last_output_at > patience:
            result, reason = HUNG, f"No output for {patience:.0f} s"
        elif told_to_stop or time.monotonic() - started > limit:
            result, reason = STOPPED, f"Stopped after {time.monotonic() - started:.0f} s"
        else:
            continue
        _say(output, f"\n{reason}. The tracebacks of all threads follow.")
        _ask_for_tracebacks(output)
        return result
    if status:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        _say(output, f"({how})")
    return FAILED if status else PASSED


def main(folder: str, name: str, path: str, limit: str, patience: str, *command: str) -> int:
    output = Path(path)
    log = _Log(Path(folder), name, output)
    try:
        return supervise(list(command), output, log, float(limit), float(patience))
    except OSError as error:
        _say(output, str(error))
        return FAILED
    finally:
        log.copy()
        _end_descendants(output)
        log.copy(last=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
