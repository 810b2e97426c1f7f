"""One side of a comparison, in a process of its own. It times a round for each line it reads."""

import importlib
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.workloads import WORKLOADS

_CHECKED_STEPS = 4
_ROUND_SECONDS = 0.5


class Side(NamedTuple):
    step: Callable[[], Any]
    """Returns the loss or the logits, which are not read while timing."""
    sync: Callable[[], object]
    peak_bytes: Callable[[], int]
    """On the GPU."""
    floor: Callable[[], float | None] = lambda: None


def _seconds_per_step(side: Side, steps: int) -> float:
    side.sync()
    started = time.perf_counter()
    for _ in range(steps):
        side.step()
    side.sync()
    return (time.perf_counter() - started) / steps


def main(module: str, mode: str, workload: str, device: str, precision: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # libraries print too

    def answer(**fields: object) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    make = importlib.import_module(f"benchmarks.{module}").make
    side: Side = make(WORKLOADS[workload], mode, device, precision == "bfloat16")
    losses = [float(abs(side.step()).mean().item())]
    answer(first_step_at=time.time())
    if not sys.stdin.readline():
        return
    losses += [float(abs(side.step()).mean().item()) for _ in range(_CHECKED_STEPS - 1)]
    estimate = statistics.median(_seconds_per_step(side, 1) for _ in range(5))
    answer(losses=losses)
    for request in sys.stdin:
        if request.strip() == "floor":
            answer(seconds=side.floor())
            continue
        seconds = _seconds_per_step(side, max(round(_ROUND_SECONDS / estimate), 2))
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        answer(seconds=seconds, peak_bytes=resident if device == "cpu" else side.peak_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
