"""The tests that use the GPU, in several processes, and in a fresh one after a fault or a hang."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.on_gpu.report import Report
from benchmarks.on_gpu.runner import Outcome, Runner, Status

STARTING = "starting "
"""What the plugin prints before the name of each test."""
FOLDERS_NOT_SEARCHED = "fake_gpu", "parity", "ranks", "cpu"
"""The folders of tests/ that are not searched for tests to run on a GPU."""
_TESTS_IN_A_PART = 40
_PROCESSES_FOR_A_PART = 5  # a fault that keeps coming back should not use up the run
_MAX_JOBS = 12


def parts(tests: Sequence[str]) -> dict[str, list[str]]:
    """Groups of tests by name. Each file's first comes first, so a short run reaches all files."""
    files: dict[str, list[str]] = {}
    for test in tests:
        files.setdefault(test.partition("::")[0], []).append(test)
    found = []
    for file, own in files.items():
        starts = range(0, len(own), _TESTS_IN_A_PART)
        for number, start in enumerate(starts, 1):
            name = f"{file} ({number} of {len(starts)})" if len(starts) > 1 else file
            found.append((number, name, own[start : start + _TESTS_IN_A_PART]))
    return {name: own for _, name, own in sorted(found, key=lambda part: part[0])}


class Suite:
    def __init__(self, runner: Runner, report: Report, device: str) -> None:
        self._runner, self._report, self._device = runner, report, device

    def _pytest(self, name: str, arguments: Sequence[object]) -> tuple[Outcome, list[list[str]]]:
        """Run pytest with the plugin. Returns its outcome and the events that the plugin logged."""
        events = self._runner.new_file()
        # Without capture, a test's output is in the log even if the process dies.
        command = [sys.executable, "-m", "pytest", "-qs", "--tb=short", "--no-summary"]
        command += ["-p", "no:cacheprovider", "-p", "benchmarks.on_gpu.plugin"]
        command += [f"--devices={self._device}", f"--events={events}"]
        # The processes share the cores, on which they compute their references.
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "2")
        outcome = self._runner.run(
            name,
            [*command, *arguments],
            environment=os.environ | threads | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        )
        return outcome, [json.loads(line) for line in events.read_text().split("\n")[:-1]]

    def run(self, paths: Sequence[str], wanted: Callable[[str], bool]) -> bool:
        """Runs the wanted parts of these paths. False if some of their tests did not run."""
        name = "tests/"
        self._report.start(name)
        outcome, events = self._pytest(name, ["--collect-only", "-q", *paths])
        tests = [test for event, test, _ in events if event == "collected"]
        self._report.end(name, outcome, f"{len(tests)} found that use the GPU")
        if outcome.status not in (Status.PASSED, Status.NOT_RUN):
            self._report.fail(f"{outcome.status}: {name}", outcome.output)
        chosen = {name: own for name, own in parts(tests).items() if wanted(name)}
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_JOBS)) as pool:
            done = list(pool.map(self._part, chosen, chosen.values()))
        return outcome.status is not Status.NOT_RUN and all(done)

    def _part(self, name: str, tests: list[str]) -> bool:
        """Run the tests, in a new process after each crash or hang. False if some did not run."""
        self._report.start(name)
        results: dict[str, Status | str] = {}
        outcomes: list[Outcome] = []
        while (left := [test for test in tests if test not in results]) and (
            len(outcomes) < _PROCESSES_FOR_A_PART
        ):
            (chosen := self._runner.new_file()).write_text(json.dumps(left))
            file = left[0].partition("::")[0]
            outcome, events = self._pytest(name, [f"--chosen={chosen}", file])
            outcomes.append(outcome)
            results |= (new_results := self._read(name, outcome, events))
            if not new_results:
                break

        statuses = {*results.values(), *(outcome.status for outcome in outcomes)}
        worst = (Status.HUNG, Status.FAILED, Status.STOPPED, Status.NOT_RUN, Status.PASSED)
        counts = Counter(results.get(test, Status.NOT_RUN).lower() for test in tests)
        self._report.end(
            name,
            Outcome(
                next(filter(statuses.__contains__, worst)), "", sum(x.seconds for x in outcomes)
            ),
            ", ".join(f"{count} {result}" for result, count in sorted(counts.items())),
        )
        return len(results) == len(tests)

    def _read(
        self, name: str, outcome: Outcome, events: list[list[str]]
    ) -> dict[str, Status | str]:
        """The result of each test that one process started. Its failures go into the report."""
        results: dict[str, Status | str] = {}
        tracebacks: dict[str, list[str]] = {}
        running = None
        for event, test, text in events:
            if event == "started":
                running, results[test] = test, Status.PASSED
            elif event == "ended":
                running = None
            elif event == "skipped":
                results[test] = event
            elif event == "failed":
                results[test] = Status.FAILED
                tracebacks.setdefault(test, []).append(text)
        reasons = {test: "\n\n".join(texts) for test, texts in tracebacks.items()}
        last_output = outcome.output.rpartition(f"\n{STARTING}{next(reversed(results), '')}\n")[2]
        if running:  # its output has any earlier failure of its own too
            status = Status.FAILED if outcome.status is Status.PASSED else outcome.status
            results[running], reasons[running] = status, last_output
        for test, reason in reasons.items():
            self._report.fail(f"{results[test]}: {test}", reason)
        explained = running or (reasons and outcome.output.endswith("(exit status 1)"))
        if outcome.status not in (Status.PASSED, Status.NOT_RUN) and not explained:
            self._report.fail(f"{outcome.status}: {name}, outside its tests", last_output)
        return results
