"""Times a workload on all sides, in alternating rounds, once they agree on the loss."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
SIDES = {
    "cudnnwrap jit": ("ours", "jit"),
    "cudnnwrap plain": ("ours", "plain"),
    "PyTorch eager": ("pytorch", "eager"),
    "torch.compile": ("pytorch", "compile"),
    "torch.compile in a CUDA graph": ("pytorch", "graph"),
}
HEADER = [
    "| Workload | Side | Step, ms | Spread, ms | Over ours | Peak MB | First step, s |",
    "|---|---|---|---|---|---|---|",
]
_ROUNDS = 7


class _Process:
    def __init__(self, command: Sequence[str], stack: ExitStack) -> None:
        # These settings hold OpenBLAS to an older processor's kernels.
        environment = {
            k: v
            for k, v in os.environ.items()
            if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
        }
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.started = time.time()
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            cwd=ROOT,
            env=environment,
        )
        stack.enter_context(self._process)
        self.rounds: list[dict[str, Any]] = []
        self.first = self._answer()

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._errors.seek(0)
            raise ChildProcessError(self._errors.read()[-1500:])
        return dict(json.loads(line))

    def time_a_round(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.rounds.append(self._answer())
        time.sleep(0.1)  # its threads spin for a while


def compare(
    workload: str, device: str, precision: str, sides: Sequence[str], peer_python: str
) -> tuple[list[str], list[str]]:
    """The rows of a table under HEADER, and what went wrong. The first side is the base."""
    running: dict[str, _Process] = {}
    problems = []
    with ExitStack() as stack:
        for name in sides:
            module, mode = SIDES[name]
            python = sys.executable if module == "ours" else peer_python
            try:
                running[name] = _Process(
                    [python, "-m", "benchmarks.side", module, mode, workload, device, precision],
                    stack,
                )
            except ChildProcessError as error:
                problems.append(f"{name} failed on {workload}:\n{error}")
        if not running:
            return [], problems
        base = next(iter(running.values()))
        tolerance = 0.05 if precision == "bfloat16" else 0.005
        for name, process in list(running.items()):
            theirs, ours = process.first["losses"], base.first["losses"]
            if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(theirs, ours)):
                problems.append(f"{name} reaches the losses {theirs} on {workload}, not {ours}")
                del running[name]
        for _ in range(_ROUNDS):
            for process in running.values():
                process.time_a_round()

    rows, times = [], {name: [1e3 * r["seconds"] for r in p.rounds] for name, p in running.items()}
    for name, process in running.items():
        median = statistics.median(times[name])
        ratio = f"{median / statistics.median(times[sides[0]]):.2f}" if sides[0] in times else ""
        rows.append(
            f"| {workload}, {precision} | {name} | {median:.3g} "
            f"| {min(times[name]):.3g} to {max(times[name]):.3g} | {ratio} "
            f"| {process.rounds[-1]['peak_bytes'] / 1e6:.0f} "
            f"| {process.first['first_step_at'] - process.started:.1f} |"
        )
    return rows, problems
