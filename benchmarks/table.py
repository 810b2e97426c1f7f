"""What the sides have measured, and the rows that it makes."""

import json
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.side import ANSWER

HEADER = [
    "| Workload | Side | Step, ms | Range, ms | Over ours | Peak MB | Cold, s | Warm, s |",
    "|---|---|---|---|---|---|---|---|",
]
_LOSS_TOLERANCES = {"bfloat16": 0.05, "tf32": 0.02, "float32": 0.005}
PRECISIONS = tuple(_LOSS_TOLERANCES)


@dataclass
class Measurement:
    """What one side measured on one workload."""

    starts: list[float] = field(default_factory=list)
    """Seconds to the end of the first step: with empty caches, and then with full ones."""
    losses: list[float] = field(default_factory=list)
    rounds: list[float] = field(default_factory=list)
    """The seconds of a step, in each round."""
    peak_bytes: int = 0
    lower_bound: float | None = None
    estimate: float | None = None
    """The seconds that `gpu_model` expects on an H100."""

    def read(self, output: str, started: float) -> None:
        """Takes the answers from the output of a side that started at this `time.time()`."""
        for line in output.splitlines():
            if ANSWER in line:
                answer = json.loads(line.partition(ANSWER)[2])
                if "first_step_at" in answer:
                    self.starts.append(answer["first_step_at"] - started)
                if "seconds" in answer:
                    self.rounds.append(answer["seconds"])
                self.losses = answer.get("losses", self.losses)
                self.peak_bytes = answer.get("peak_bytes", self.peak_bytes)
                self.lower_bound = answer.get("lower_bound", self.lower_bound)


def milliseconds(seconds: float) -> str:
    return f"{float(f'{1e3 * seconds:.3g}'):g}"


def losses_agree(ours: list[float], theirs: list[float], precision: str = "float32") -> bool:
    # Against the first loss: Adam magnifies rounding, so the peers drift apart too.
    tolerance = _LOSS_TOLERANCES[precision] * ours[0]
    return all(abs(a - b) <= tolerance for a, b in zip(ours, theirs))


def rows(
    workload: str, precision: str, sides: Mapping[str, Measurement], base: str
) -> tuple[list[str], list[str]]:
    """The rows under HEADER of the sides that were timed, and where their losses disagree.

    Only a side that reaches the losses of `base` gets a ratio to it.
    """
    timed = {name: side for name, side in sides.items() if side.rounds}
    ours, title = timed.get(base), f"| {workload}, {precision}"
    lines, problems = [], []

    def ratio(name: str, seconds: float, losses: list[float]) -> str:
        if ours is None:
            return ""
        if losses_agree(ours.losses, losses, precision):
            return f"{seconds / statistics.median(ours.rounds):.2f}"
        problems.append(
            f"On {workload} in {precision}, {name} reaches the losses {losses}, "
            f"and {base} {ours.losses}"
        )
        return "wrong losses"

    for name, side in timed.items():
        median = statistics.median(side.rounds)
        cold, warm, *_ = [*(f"{seconds:.1f}" for seconds in side.starts), ""]
        lines.append(
            f"{title} | {name} | {milliseconds(median)} "
            f"| {milliseconds(min(side.rounds))} to {milliseconds(max(side.rounds))} "
            f"| {ratio(name, median, side.losses)} | {side.peak_bytes / 1e6:.0f} "
            f"| {cold} | {warm} |"
        )
    if ours:
        computed = {"lower bound": ours.lower_bound, "estimate for an H100": ours.estimate}
        for name, seconds in computed.items():
            if seconds:
                share = seconds / statistics.median(ours.rounds)
                lines.append(f"{title} | {name} | {milliseconds(seconds)} | | {share:.2f} | | | |")
    return lines, problems
