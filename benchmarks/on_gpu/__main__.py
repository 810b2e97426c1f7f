"""Everything that needs a real GPU, in one report, with the most telling parts first.

It runs from a bare checkout, offline, on Linux. See docs/on-a-card.md.
"""

import argparse
import contextlib
import functools
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.compare import ROOT, environment_with_caches
from benchmarks.on_gpu import suite, timings
from benchmarks.on_gpu.describe import GPU_COUNT, OPENED
from benchmarks.on_gpu.report import Report, say, title_for
from benchmarks.on_gpu.runner import Outcome, Runner, Status

_CHECK_PATIENCES = 4
"""A check may take this many times --patience in all."""
_CHECKS = _DOCTOR, _TRAIN, _RANKS = "doctor --full", "cudnnwrap train", "a rank on each card"


class Run:
    """Runs the wanted parts in order. A part is one check, one timing or a group of tests."""

    def __init__(self, options: argparse.Namespace, runner: Runner, report: Report) -> None:
        self._options, self._device = options, options.device
        self._runner, self._report = runner, report
        self._wanted = functools.partial(_wanted, only=options.only, skip=options.skip)
        self.complete = True
        """Whether every wanted check and test has run. The timings need not."""

    def _check(self, name: str, *arguments: object) -> Outcome:
        """Run `python -m ARGUMENTS` as the part `name`, and put its outcome in the report."""
        self._report.start(name)
        outcome = self._runner.run(
            name,
            [sys.executable, "-m", *arguments],
            limit=_CHECK_PATIENCES * self._runner.patience,
            patience=2 * self._runner.patience,
            # Algorithms that were timed beside other work should not be remembered.
            environment=environment_with_caches(self._runner.scratch / "checks"),
        )
        self._report.end(name, outcome)
        if outcome.status is Status.NOT_RUN:
            self.complete = False
        elif outcome.status is Status.PASSED:
            self._report.show(name, outcome.output)
        else:
            self._report.fail(f"{outcome.status}: {name}", outcome.output)
        return outcome

    def _checks(self, gpu_count: int) -> dict[str, list[object]]:
        """The arguments of each wanted check, by its name."""
        device, out = self._device, self._runner.out
        # The doctor's own limit must come before ours, so that it goes on after a case that hangs.
        time_limit = f"--time-limit={max(self._runner.patience, 1)}"
        # `launch` holds its job's output back, and a single rank needs no launcher.
        ranks = "tests.ranks.job" if device != "cpu" and gpu_count == 1 else "tests.ranks.launch"
        checks: dict[str, list[object]] = {
            _DOCTOR: ["layers.cli", "doctor", "--full", "--device", device, time_limit],
            _TRAIN: [
                "layers.cli",
                "train",
                "--device",
                device,
                "--out",
                self._runner.scratch / "run",
            ],
            _RANKS: [ranks, device],
        }
        if device != "cpu":
            properties = out / "device-properties.json"
            checks["device properties"] = ["benchmarks.on_gpu.describe", device, properties]
        return {name: check for name, check in checks.items() if self._wanted(name)}

    def all_parts(self) -> None:
        options, device = self._options, self._device
        described = self._check("the device", "benchmarks.on_gpu.describe", device).output
        if not (opened := re.search(f"^{OPENED}(.*)", described, re.MULTILINE)):
            self._check("doctor", "layers.cli", "doctor", "--device", device)  # it names the cause
            return
        self._report.title = title_for(device, opened[1])

        gpu_count = re.search(rf"^{GPU_COUNT}(\d+)", described, re.MULTILINE)
        checks = self._checks(int(gpu_count[1]) if gpu_count else 1)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: self._check(name, *checks[name]), checks))

        timer = timings.Timer(self._runner, self._report, device, options.peer_python)
        headline, rest = timings.in_order(device)
        self._time(timer, headline)
        if files := _test_files(options.only, options.skip):
            self.complete &= suite.Suite(self._runner, self._report, device).run(
                files, self._wanted
            )
        self._time(timer, rest)

    def _time(self, timer: timings.Timer, some: Sequence[timings.Timing]) -> None:
        for timing in some:
            if self._wanted(timing.name):
                timer.run(timing)
            if timing.estimate_name and self._wanted(timing.estimate_name):
                timer.estimate(timing)


def _wanted(name: str, only: Sequence[str], skip: Sequence[str]) -> bool:
    chosen = not only or any(text in name for text in only)
    return chosen and not any(text in name for text in skip)


def _test_files(only: Sequence[str], skip: Sequence[str]) -> list[str]:
    """The test files that --only and --skip leave, relative to the repository."""
    paths = [
        path
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if path.relative_to(ROOT).parts[1] not in suite.FOLDERS_NOT_SEARCHED
    ]
    files = [str(path.relative_to(ROOT)) for path in paths]
    only = [text.partition(" (")[0] for text in only]  # the parts of a file are numbered
    return [file for file in files if _wanted(file, only, skip)]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_gpu", description=__doc__)
    add, texts = parser.add_argument, {"nargs": "+", "default": [], "metavar": "TEXT"}
    add("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal")
    add("--peer-python", default=sys.executable, help="one that has the peers")
    add("--only", **texts, help="the parts whose names contain any of these")  # type: ignore[arg-type]
    add("--skip", **texts, help="not the parts whose names contain any of these")  # type: ignore[arg-type]
    add("--budget", type=float, default=540, metavar="SECONDS", help="for all (default: 540)")
    add(
        "--patience",
        type=float,
        default=60,
        metavar="SECONDS",
        help="without output, after which a part counts as hung (default: 60)",
    )
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("it needs Linux; elsewhere, run `cudnnwrap doctor --full` and pytest")
    if not (options.budget > 0 and options.patience > 0):
        parser.error("--budget and --patience must be positive")
    names = [*_CHECKS, "the device", "device properties"]
    for some in timings.in_order(options.device):
        names += [name for timing in some for name in (timing.name, timing.estimate_name) if name]
    for text in options.only:
        if not any(text in name for name in names) and not _test_files([text], []):
            parser.error(f"no part has {text!r} in its name")
    return options


def main() -> int:
    options = _parse()
    out = (options.out or ROOT / "runs" / time.strftime("on_gpu-%Y%m%d-%H%M%S")).resolve()
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out)
    say(f"The report is {report.path}")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        contextlib.closing(Runner(out, Path(scratch), options.budget, options.patience)) as runner,
    ):
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda *_: runner.stop())
        run = Run(options, runner, report)
        run.all_parts()
    report.finished = True
    report.write()
    say("\n".join(["", report.title, *report.timings, *report.failures]))
    if not run.complete:
        say("Some checks or tests did not run; the report lists them.")
    return int(bool(report.failures) or not run.complete)


if __name__ == "__main__":
    sys.exit(main())
