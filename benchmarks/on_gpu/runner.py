"""Starts parts under a supervisor, within the run's budget."""

import itertools
import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from benchmarks.compare import ROOT
from benchmarks.on_gpu import supervisor

_MIN_SECONDS = 3  # nothing gets as far as the GPU in less


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    HUNG = "HUNG"
    STOPPED = "OUT OF TIME"
    SKIPPED = "skipped"
    NOT_RUN = "not run"


_STATUSES = {
    supervisor.PASSED: Status.PASSED,
    supervisor.HUNG: Status.HUNG,
    supervisor.STOPPED: Status.STOPPED,
}


@dataclass(frozen=True)
class Outcome:
    status: Status
    output: str = ""
    seconds: float = 0


class Runner:
    """Runs each part in a process of its own. Any number of threads may run parts at once.

    Args:
        out: the folder of the log.
        scratch: a folder for what need not be kept.
        budget: the seconds from now after which nothing runs.
        patience: the seconds without output after which a part counts as hung.
    """

    def __init__(self, out: Path, scratch: Path, budget: float, patience: float) -> None:
        self.out, self.scratch, self.patience = out, scratch, patience
        self._deadline, self._numbers = time.monotonic() + budget, itertools.count()
        # Every supervisor reads this pipe, and stops when it closes: by `stop`, or by our death.
        reading, writing = os.pipe()
        self._stop_reader, self._stop_writer = open(reading, "rb"), open(writing, "wb")  # noqa: SIM115

    def stop(self) -> None:
        """Ends the parts that run, with their tracebacks, and starts no more."""
        self._deadline = 0
        self._stop_writer.close()

    def close(self) -> None:
        self.stop()
        self._stop_reader.close()

    def new_file(self) -> Path:
        path = self.scratch / str(next(self._numbers))
        path.touch()
        return path

    def run(
        self,
        name: str,
        command: Sequence[object],
        limit: float = math.inf,
        patience: float | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Outcome:
        """Run `command` for at most `limit` seconds, unless the budget has too little left."""
        started = time.monotonic()
        if (limit := min(limit, self._deadline - started)) < _MIN_SECONDS:
            return Outcome(Status.NOT_RUN)
        output = self.new_file()
        arguments = [self.out, name, output, limit, patience or self.patience, *command]
        code = subprocess.call(
            [sys.executable, "-I", "-S", supervisor.__file__, *map(str, arguments)],
            stdin=self._stop_reader,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
        )
        lines = output.read_bytes().decode(errors="replace").strip().split("\n")
        # As a terminal shows it, without the earlier states of progress bars.
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
        return Outcome(_STATUSES.get(code, Status.FAILED), text, time.monotonic() - started)
