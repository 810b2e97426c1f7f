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
    "cudnnwrap jit on NumPy alone": ("ours", "numpy"),
    "cudnnwrap plain": ("ours", "plain"),
    "PyTorch eager": ("pytorch", "eager"),
    "torch.compile": ("pytorch", "compile"),
    "torch.compile in a CUDA graph": ("pytorch", "graph"),
    "JAX jit": ("jax_", "jit"),
}
HEADER = [
    "| Workload | Side | Step, ms | Spread, ms | Over ours | Peak MB | Cold, s | Warm, s |",
    "|---|---|---|---|---|---|---|---|",
]
ENVIRONMENT = {
    k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
}
"""Those two hold OpenBLAS to an older processor's kernels."""
_CACHES = (
    "CUDNNWRAP_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "JAX_COMPILATION_CACHE_DIR",
)


class _Process:
    def __init__(self, command: Sequence[str], caches: str, stack: ExitStack) -> None:
        environment = ENVIRONMENT | {name: os.path.join(caches, name) for name in _CACHES}
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        started = time.time()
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
        self.first_step = self._answer()["first_step_at"] - started

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._errors.seek(0)
            raise ChildProcessError(self._errors.read()[-1500:])
        return dict(json.loads(line))

    def ask(self, request: str = "") -> dict[str, Any]:
        print(request, file=self._process.stdin, flush=True)
        answer = self._answer()
        time.sleep(0.1)  # its threads spin for a while
        return answer


def compare(
    workload: str, device: str, precision: str, sides: Sequence[str], peer_python: str, rounds: int
) -> tuple[list[str], list[str]]:
    """The rows of a table under HEADER, and what went wrong. The first side is the base."""
    running: dict[str, _Process] = {}
    problems, cold, losses = [], {}, {}
    with ExitStack() as stack:
        for name in sides:
            module, mode = SIDES[name]
            python = sys.executable if module == "ours" else peer_python
            command = [python, "-m", "benchmarks.side", module, mode, workload, device, precision]
            caches = stack.enter_context(tempfile.TemporaryDirectory())
            try:
                with ExitStack() as once:
                    cold[name] = _Process(command, caches, once).first_step
                process = _Process(command, caches, stack)
                losses[name], running[name] = process.ask()["losses"], process
            except ChildProcessError as error:
                problems.append(f"{name} failed on {workload}:\n{error}")
        ours: list[float] = next(iter(losses.values()), [])
        tolerance = 0.05 if precision == "bfloat16" else 0.005
        for name, theirs in losses.items():
            # Against the first loss: Adam magnifies rounding, so the peers drift apart too.
            if not all(abs(a - b) <= tolerance * ours[0] for a, b in zip(theirs, ours)):
                problems.append(f"{name} reaches the losses {theirs} on {workload}, not {ours}")
                del running[name]
        for _ in range(rounds):
            for process in running.values():
                process.rounds.append(process.ask())
        floor = running[sides[0]].ask("floor")["seconds"] if sides[0] in running else None

    title = f"| {workload}, {precision}"
    rows, times = [], {name: [1e3 * r["seconds"] for r in p.rounds] for name, p in running.items()}
    base = statistics.median(times.get(sides[0], [math.nan]))
    for name, process in running.items():
        median = statistics.median(times[name])
        rows.append(
            f"{title} | {name} | {median:.3g} | {min(times[name]):.3g} to {max(times[name]):.3g} "
            f"| {median / base:.2f} | {process.rounds[-1]['peak_bytes'] / 1e6:.0f} "
            f"| {cold[name]:.1f} | {process.first_step:.1f} |"
        )
    if floor:
        rows.append(f"{title} | floor | {1e3 * floor:.3g} | | {1e3 * floor / base:.2f} | | | |")
    return rows, problems
