"""Prints a row for each case as it finishes, then the details of each failure, and a summary."""

import collections
import importlib
import textwrap
import time
from collections.abc import Sequence
from contextlib import closing

import cudnnwrap as cw
from layers.selftest.child import Row
from layers.selftest.supervisor import Supervisor

_REMARK_WIDTH = 150
"""A row's remark is cut to this. The details of a failure show it whole."""


def run(
    device: str, words: Sequence[str], time_limit: float, table: str = "layers.selftest.cases"
) -> list[str]:
    """Runs the cases in the module `table` whose names have all `words`. Returns the problems."""
    names = _select([case.name for case in importlib.import_module(table).CASES], words)
    supervisor, width = Supervisor(table, names, device, time_limit), max(map(len, names))
    rows: list[Row] = []
    problems, start = [], time.perf_counter()
    try:
        with closing(supervisor.rows()) as finished:
            for row in finished:
                if not rows:
                    print(f"\n{_what_is_compared(supervisor.device, supervisor.description)}\n")
                    print(f"{'Case':{width}}  Result     Error  Tolerance  Seconds  Algorithm")
                rows.append(row)
                print(_line(row, width), flush=True)
    except cw.DeviceError as error:
        problems.append(str(error))
    finally:  # also after Ctrl-C
        failed = [row for row in rows if row.failed]
        for row in failed:
            print(f"\n{row.result}: {row.name}" + (f" ({row.remark})" if row.remark else ""))
            print(textwrap.indent(row.details, "    "))
        print(f"\n{_summary(rows, len(names))}, in {time.perf_counter() - start:.0f} s", flush=True)
    if failed:
        problems.append(
            f"{len(failed)} of the cases failed; please paste all of this into a bug report. "
            f"To repeat the first: cudnnwrap doctor --full --device {supervisor.device} "
            f"--only {failed[0].name}"
        )
    return problems


def _select(names: Sequence[str], words: Sequence[str]) -> list[str]:
    """The names that have all the words. It raises if there is none."""
    wanted = set(" ".join(words).lower().split())
    chosen = [name for name in names if wanted <= set(name.lower().split())]
    if not chosen:
        families = ", ".join(dict.fromkeys(name.split()[0] for name in names))
        raise cw.ArgumentError(
            f"no case has all of {' '.join(words)!r} in its name; names start with {families}"
        )
    return chosen


def _what_is_compared(device: str, description: str) -> str:
    """The report's heading, which says what a pass shows and what it does not."""
    if device != "cpu":
        return f"Comparing {device} ({description}) with NumPy in float64."
    if "LLVM" in description:
        return (
            f"Comparing the CPU's compiled code ({description}) with NumPy in float64.\n"
            "No card is tested. What the CPU does not compile, such as shifts, runs on NumPy."
        )
    return (
        "Comparing the NumPy backend in each type with itself in float64, and with known values.\n"
        "No card is tested, and no compiled code: the cpu extra (llvmlite) is missing or off."
    )


def _line(row: Row, width: int) -> str:
    """A case's line in the table."""
    error, tolerance = "", ""
    if row.error is not None:
        error = f"{row.error:.1e}" if row.tolerance and row.error else f"{row.error:g}"
        tolerance = f"{row.tolerance:.1e}" if row.tolerance else "exact"
    remark = textwrap.shorten(row.remark, _REMARK_WIDTH, placeholder=" ...")
    numbers = f"{error:>8}  {tolerance:>9}  {row.seconds:7.2f}"
    return f"{row.name:{width}}  {row.result:7} {numbers}  {remark}".rstrip()


def _summary(rows: Sequence[Row], total: int) -> str:
    counts = collections.Counter("failed" if row.failed else row.result for row in rows)
    parts = [f"{counts[result]} {result}" for result in ("ok", "failed", "skipped")]
    if len(rows) < total:
        parts.append(f"{total - len(rows)} not run")
    return f"{total} {'case' if total == 1 else 'cases'}: {', '.join(parts)}"
