"""The process in which cases run. It reads a job, and writes a line of JSON for each case."""

import dataclasses
import faulthandler
import importlib
import json
import os
import sys
import time
import traceback
import warnings
from dataclasses import dataclass
from typing import Any

import cudnnwrap as cw
from layers.selftest.case import Case, Skipped

REPLY = "cudnnwrap reply: "
"""Starts each line for the parent, to tell it from what the libraries print."""


@dataclass(frozen=True)
class Row:
    """A case's row in the report. `result` is ok, skipped, WRONG, ERROR, CRASH or HANG."""

    name: str
    result: str
    seconds: float
    remark: str = ""
    """The algorithms that ran, or in a few words why none did."""
    error: float | None = None
    tolerance: float | None = None
    details: str = ""

    @property
    def failed(self) -> bool:
        return self.result not in ("ok", "skipped")


def main() -> None:
    job = json.load(sys.stdin)

    def reply(**message: Any) -> None:
        print(f"\n{REPLY}{json.dumps(message)}", flush=True)

    def start_clock() -> None:
        """Make the process print its tracebacks and exit if the time limit passes from now."""
        faulthandler.dump_traceback_later(job["time_limit"], exit=True)

    faulthandler.enable()
    cases = {case.name: case for case in importlib.import_module(job["table"]).CASES}
    start_clock()
    try:
        with warnings.catch_warnings(action="ignore"), cw.Handler(job["device"]) as handler:
            device, description = handler.device, handler.info.name
    except cw.Error as error:
        return reply(problem=str(error))
    reply(device=device, description=description)
    for name in job["names"]:
        start_clock()
        row = _run(cases[name], device)
        usable = row.result != "ERROR" or _is_usable(device)  # some CUDA errors are sticky
        reply(row=dataclasses.asdict(row), usable=usable)
        if not usable:
            os._exit(1)  # finalizers would only meet the same error


def _run(case: Case, device: str) -> Row:
    start = time.perf_counter()
    try:
        verdict = case.run(device)
    except Skipped as reason:
        return Row(case.name, "skipped", time.perf_counter() - start, str(reason))
    except Exception as error:
        remark, details = type(error).__name__, traceback.format_exc()
        return Row(case.name, "ERROR", time.perf_counter() - start, remark, details=details)
    worst = max(verdict.differences, key=lambda difference: difference.severity)
    return Row(
        case.name,
        "WRONG" if verdict.failures else "ok",
        time.perf_counter() - start,
        "; ".join(verdict.algorithms),
        worst.error,
        worst.tolerance,
        "\n".join(map(str, verdict.failures)),
    )


def _is_usable(device: str) -> bool:
    """Whether the device still takes work in this process."""
    try:
        with cw.Handler(device) as handler:
            handler.allocate(16).fill(0)
            handler.sync_device()
    except Exception:
        return False
    return True
