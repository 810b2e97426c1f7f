"""Everything that needs a real card, in one report: tests, training, timings, properties.

Runs from a bare checkout, offline, in under eight minutes. Each part has a process of its own,
so that a crash hides nothing else. `--device cpu` rehearses it. What finds no time is listed as
such, and can be run with `--only timings --workloads ...`.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare import ROOT
from benchmarks.workloads import WORKLOADS

_BUDGET_SECONDS = 460
_TEST_SECONDS, _TRAINING_SECONDS = 150, 60
_DESCRIBE = """
import sys, cudnnwrap as cw
with cw.Handler(sys.argv[1]) as h:
    print(h)
    for name, version in h.info.versions.items():
        print(name, version, h.info.paths.get(name, ""))
    if h.device != "cpu":
        open(sys.argv[2], "w").write(h.cudnn.device_properties())
"""


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    seconds: float
    output: str
    shown: bool

    @property
    def passed(self) -> bool:
        return self.status == "passed"


class Report:
    """Written anew after each part, so that a run that is cut short still leaves one."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._device, self._started = folder, device, time.monotonic()
        self.outcomes: list[Outcome] = []

    def run(
        self, name: str, arguments: Sequence[object], limit: float, shown: bool = True
    ) -> Outcome:
        started = time.monotonic()
        if (limit := min(limit, self._started + _BUDGET_SECONDS - started)) < 1:
            return Outcome(name, "NO TIME LEFT", 0, "", False)
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(
            [sys.executable, "-X", "faulthandler", *map(str, arguments)],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=limit)[0]
                status = f"FAILED ({process.returncode})" if process.returncode else "passed"
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                output, status = process.communicate()[0], "TIMED OUT"
        return Outcome(name, status, time.monotonic() - started, output.strip(), shown)

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        print(f"{outcome.status:12} {outcome.seconds:5.0f} s  {outcome.name}", flush=True)
        rehearsal = " (a rehearsal: no GPU result)" if self._device == "cpu" else ""
        lines = [
            f"# cudnnwrap on {self._device}{rehearsal}",
            "",
            "| Part | Result | Seconds | Last line |",
            "|---|---|---|---|",
        ]
        for each in self.outcomes:
            last = "" if each.shown else each.output.rpartition("\n")[2]
            lines.append(f"| {each.name} | {each.status} | {each.seconds:.0f} | {last} |")
        for each in (
            each for each in self.outcomes if each.output and (each.shown or not each.passed)
        ):
            output = [
                line for line in each.output.splitlines() if line and "%|" not in line
            ]  # no bars
            lines += ["", f"## {each.name}", "", "```", *output[-200:], "```"]
        (self._folder / "report.md").write_text("\n".join(lines) + "\n")


def _test(report: Report, out: Path, device: str) -> None:
    def test(path: Path) -> Outcome:
        pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--devices", device]
        return report.run(str(path.relative_to(ROOT)), [*pytest, path], _TEST_SECONDS, shown=False)

    folders = (ROOT / "tests" / name for name in ("backends", "tensors", "training"))
    groups = [path for folder in folders for path in sorted(folder.glob("test_*.py"))]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 12)) as pool:
        for outcome in pool.map(test, groups):
            report.add(outcome)

    report.add(report.run("a rank on each card", ["-m", "tests.ranks.launch", device], 90))
    train = ["-m", "layers.cli", "train", "--device", device, "--out", out / "run", "--overwrite"]
    report.add(report.run("cudnnwrap train", train, _TRAINING_SECONDS))


def _time(report: Report, device: str, workloads: Sequence[str], peer_python: str) -> None:
    """The peers that compile take minutes, so every workload first runs beside eager PyTorch."""
    timing = ["-m", "benchmarks", "--device", device, "--peer-python", peer_python, "--rounds", 3]
    usual = "float32" if device == "cpu" else "bfloat16"
    eager = ["--sides", "cudnnwrap jit", "PyTorch eager"]
    passes = [(usual, "eager PyTorch", eager), (usual, "all peers", [])]
    passes += [("float32", "all peers", [])] * (device != "cpu")
    for precision, peers, sides in passes:
        for workload in workloads:
            arguments = [*timing, "--workloads", workload, "--precision", precision, *sides]
            report.add(report.run(f"{workload} in {precision}, beside {peers}", arguments, 400))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_gpu", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has the peers")
    parser.add_argument("--only", choices=("tests", "timings"))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    out, device = options.out.resolve(), options.device
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out, device)
    report.add(
        report.run("the device", ["-c", _DESCRIBE, device, out / "device-properties.json"], 60)
    )

    if options.only != "timings":
        _test(report, out, device)
    if options.only != "tests":
        _time(report, device, options.workloads, options.peer_python)
    print(f"The report is {out / 'report.md'}")
    return not all(outcome.passed for outcome in report.outcomes)


if __name__ == "__main__":
    sys.exit(main())
