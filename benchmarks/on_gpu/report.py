"""The report, which is written anew at each change, so that a run that is killed leaves one."""

import contextlib
import itertools
import threading
from pathlib import Path

from benchmarks.on_gpu.runner import Outcome, Status
from benchmarks.table import HEADER

_SHOWN_CHARACTERS = 100_000


def _block(title: str, text: str) -> list[str]:
    if len(text) > _SHOWN_CHARACTERS:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]}\n[... the log has the rest ...]\n{text[-half:]}"
    return ["", f"### {title}", "", "````", text, "````"]


def title_for(device: str, device_name: str) -> str:
    """The report's title, which must never pass a rehearsal off as a GPU result."""
    if device == "cpu" or "fake GPU" in device_name:
        return f"A rehearsal, and no GPU result: cudnnwrap on {device_name}"
    return f"cudnnwrap on {device_name}"


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the run goes on when its terminal has gone
        print(text, flush=True)


class Report:
    def __init__(self, folder: Path) -> None:
        names = itertools.chain(["report.md"], (f"report-{n}.md" for n in itertools.count(2)))
        self.path = next(folder / name for name in names if not (folder / name).exists())
        self.title = "cudnnwrap: no device has been opened, so this is no GPU result"
        self.failures: dict[str, str] = {}
        """From the name of each failure to its traceback."""
        self.timings: list[str] = []
        self.finished = False
        self._parts: dict[str, str] = {}
        self._outputs: dict[str, str] = {}
        self._not_run: list[str] = []
        self._lock = threading.RLock()
        self.write()

    def start(self, name: str) -> None:
        with self._lock:
            self._parts[name] = "running | | "
            self.write()

    def end(self, name: str, outcome: Outcome, note: str = "") -> None:
        with self._lock:
            if outcome.status is Status.NOT_RUN:
                self._parts.pop(name, None)
                self._not_run.append(name)
            else:
                self._parts[name] = f"{outcome.status} | {outcome.seconds:.0f} | {note}"
                say(f"{outcome.status:11} {outcome.seconds:4.0f} s  {name}  {note}".rstrip())
            self.write()

    def fail(self, name: str, traceback: str) -> None:
        with self._lock:
            self.failures[name] = traceback
            self.write()

    def show(self, name: str, output: str) -> None:
        with self._lock:
            self._outputs[name] = output
            self.write()

    def write(self) -> None:
        with self._lock:
            state = "The run has ended" if self.finished else "The run is going on, or was killed"
            lines = [f"# {self.title}", "", f"{state}. Failures: {len(self.failures)}.", ""]
            lines += [f"- {name}" for name in self.failures]
            if self.timings:
                lines += ["", "## Timings", "", *HEADER, *self.timings]
            lines += ["", "## Parts", "", "| Part | Result | Seconds | Note |", "|---|---|---|---|"]
            lines += [f"| {name} | {columns} |" for name, columns in self._parts.items()]
            for heading, blocks in (("Failures", self.failures), ("Output", self._outputs)):
                if blocks:
                    lines += ["", f"## {heading}"]
                    lines += [line for each in blocks.items() for line in _block(*each)]
            if self._not_run:
                lines += ["", "## Not run", "", "`--only` takes these names.", ""]
                lines += [f"- {name}" for name in self._not_run]
            draft = self.path.with_suffix(".draft")
            draft.write_text("\n".join(lines) + "\n", "utf-8")
            draft.replace(self.path)
