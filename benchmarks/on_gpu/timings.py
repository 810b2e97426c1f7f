"""The timings, with each side alone on the GPU, in a part of its own."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from benchmarks.compare import SIDES, Comparison, environment_with_caches, sides_on
from benchmarks.gpu_model.sass import NOT_FOUND
from benchmarks.on_gpu.report import Report
from benchmarks.on_gpu.runner import Runner, Status
from benchmarks.table import PRECISIONS, Measurement, rows
from benchmarks.workloads import WORKLOADS

_OURS, _EAGER, _GRAPH = "cudnnwrap jit", "PyTorch eager", "torch.compile in a CUDA graph"
_HEADLINE = "resnet50"
_ROUNDS = 3
_PATIENCES_TO_COMPILE = 3
"""A side may be silent for this many times --patience, since it compiles before it answers."""


class Timing(NamedTuple):
    workload: str
    precision: str
    side: str
    warm: bool = False
    """Only a second start, with the caches that the first has filled."""

    @property
    def name(self) -> str:
        name = f"timing {self.workload}, {self.precision}, {self.side}"
        return f"{name}, warm start" if self.warm else name

    @property
    def estimate_name(self) -> str | None:
        """That of the part which follows it, and sets `gpu_model`'s estimates beside the times."""
        is_estimated = self[1:] == ("bfloat16", _OURS, False)
        return f"estimate {self.workload}, {self.precision}" if is_estimated else None


def in_order(device: str) -> tuple[list[Timing], list[Timing]]:
    """The two headline timings, and the rest. Peers that compile take minutes, so come late."""
    precisions = ("float32",) if device == "cpu" else PRECISIONS
    workloads = sorted(WORKLOADS, key=lambda name: name != _HEADLINE)

    def passes() -> Iterator[tuple[list[str], str, list[str]]]:
        yield workloads, precisions[0], [_OURS, _EAGER]
        yield [_HEADLINE], precisions[0], [_GRAPH, "JAX jit"]
        for wanted in ([_OURS, _EAGER], [_GRAPH, "JAX jit"], list(SIDES)):
            for precision in precisions:
                yield workloads, precision, wanted

    ordered = dict.fromkeys(
        Timing(workload, precision, side)
        for names, precision, wanted in passes()
        for workload in names
        for side in wanted
        if side in sides_on(device, workload, precision)
    )
    timings = [*ordered, *(timing._replace(warm=True) for timing in ordered)]
    return timings[:2], timings[2:]


class Timer:
    def __init__(self, runner: Runner, report: Report, device: str, peer_python: str) -> None:
        self._runner, self._report = runner, report
        self._device, self._peer_python = device, peer_python
        self._measured: dict[tuple[str, str], dict[str, Measurement]] = {}

    def run(self, timing: Timing) -> None:
        workload, precision, side, warm = timing
        sides = self._measured.setdefault((workload, precision), {})
        measurement = sides.setdefault(side, Measurement())
        if warm and not measurement.rounds:
            return
        patience = _PATIENCES_TO_COMPILE * self._runner.patience
        # The supervisor's limit comes first, since it also sees the side's children.
        comparison = Comparison(workload, self._device, precision, self._peer_python, 2 * patience)
        requests = [] if warm else ["losses", *["round"] * _ROUNDS, "lower_bound"]

        self._report.start(timing.name)
        started = time.time()
        outcome = self._runner.run(
            timing.name,
            [*comparison.command(side), *requests],
            patience=patience,
            environment=self._environment(timing),
        )
        measurement.read(outcome.output, started)
        if outcome.status is Status.STOPPED:  # no failure, since the timings never all fit
            self._report.show(f"{outcome.status}: {timing.name}", outcome.output)
        elif outcome.status in (Status.FAILED, Status.HUNG):
            self._report.fail(f"{outcome.status}: {timing.name}", outcome.output)
        if problems := rows(workload, precision, sides, _OURS)[1]:
            self._report.fail(f"wrong losses: {workload}, {precision}", "\n".join(problems))
        self._update_table()
        self._report.end(timing.name, outcome)

    def estimate(self, timing: Timing) -> None:
        """Times each step of our plan, beside its estimate. Without nvdisasm it only says so."""
        (workload, precision, *_), name = timing, str(timing.estimate_name)
        totals = self._runner.new_file()
        options = ["--measure", "--workloads", workload, "--precision", precision, "--json", totals]
        self._report.start(name)
        outcome = self._runner.run(
            name,
            [sys.executable, "-m", "benchmarks.gpu_model", *options],
            patience=_PATIENCES_TO_COMPILE * self._runner.patience,
            environment=self._environment(timing),
        )
        note = ""
        if text := totals.read_text():  # a broken limit is for CI to fail on, not the card's run
            sides = self._measured.setdefault((workload, precision), {})
            (estimated,) = json.loads(text).values()
            sides.setdefault(_OURS, Measurement()).estimate = estimated["total"]
            self._update_table()
            outcome = replace(outcome, status=Status.PASSED)
        elif NOT_FOUND in outcome.output:
            outcome, note = replace(outcome, status=Status.SKIPPED), NOT_FOUND
        if outcome.status in (Status.FAILED, Status.HUNG):
            self._report.fail(f"{outcome.status}: {name}", outcome.output)
        elif outcome.status is Status.PASSED:
            self._report.show(name, outcome.output)
        self._report.end(name, outcome, note)

    def _environment(self, timing: Timing) -> dict[str, str]:
        folder = "-".join((timing.workload, timing.precision, *timing.side.split()))
        return environment_with_caches(self._runner.scratch / folder)

    def _update_table(self) -> None:
        self._report.timings = [
            row for key, each in self._measured.items() for row in rows(*key, each, _OURS)[0]
        ]
