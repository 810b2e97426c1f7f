"""Estimates the time of each step of a plan on an H100, by walking its kernels' machine code.

It needs no GPU, and its times are estimates, not measurements. It exits with 1 if a kernel breaks
a limit, and with 2 if it could not run.
"""

import argparse
import fnmatch
import gc
import json
import sys
from collections import Counter
from pathlib import Path

import cudnnwrap as cw
from benchmarks.gpu_model import cases, kernel, planning, sass
from benchmarks.gpu_model.report import Report, Row
from benchmarks.gpu_model.steps import parts_of
from benchmarks.workloads import WORKLOADS


def report(case: planning.Case, precision: str, measure: bool = False) -> Report:
    math = cw.MathType.TF32 if precision == "tf32" else cw.MathType.DEFAULT
    programs = planning.planned(case, math, on_card=measure)
    gc.collect()  # or the next case would find this one's weights still in memory
    launches = {x: None for program in programs for step in program.steps for x in step.launches}
    estimates = kernel.estimates(launches)
    rows, number = [], 0
    for steps, runs, times, _ in programs:
        for position, step in enumerate(steps):
            number += 1
            time = times[position] if times else None
            for part, count in Counter(parts_of(step, estimates, precision == "tf32")).items():
                rows.append(Row(number, runs * count, part, time))
                time = None
    title = case.name if case.has_own_types and precision != "tf32" else f"{case.name}, {precision}"
    return Report(title, rows, case.tokens, programs[0].device)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_model", description=__doc__)
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="defines make(), which returns a function and a list of its arguments",
    )
    patterns = "names or patterns; all if none is named"
    add("--workloads", nargs="*", metavar="NAME", help=f"{patterns}: {', '.join(WORKLOADS)}")
    add("--ops", nargs="*", metavar="NAME", help=f"single ops, {patterns}: {', '.join(cases.OPS)}")
    add("--precision", choices=("bfloat16", "tf32", "float32"), help="by default bfloat16")
    add("--summary", action="store_true", help="leave out the table of steps")
    add("--bounds", action="store_true", help="show every bound of each kernel, in µs")
    add("--measure", action="store_true", help="also time each step on this machine's GPU")
    add("--json", type=Path, metavar="PATH", help="write the totals there, in seconds")
    return parser


def _chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[planning.Case]:
    def matching(patterns: list[str] | None, names: list[str]) -> list[str]:
        for pattern in patterns or ():
            if not fnmatch.filter(names, pattern):
                parser.error(f"{pattern} is none of {', '.join(names)}")
        found = [x for pattern in patterns or ["*"] for x in fnmatch.filter(names, pattern)]
        return [] if patterns is None else list(dict.fromkeys(found))

    if options.file and not options.file.is_file():
        parser.error(f"there is no file {options.file}")
    if not options.file and options.workloads is None and options.ops is None:
        options.workloads = []
    half = options.precision in (None, "bfloat16")
    return [
        *([cases.of_file(options.file)] if options.file else []),
        *(cases.workload(name, half) for name in matching(options.workloads, list(WORKLOADS))),
        *(cases.op(name, half) for name in matching(options.ops, list(cases.OPS))),
    ]


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    chosen, reports = _chosen(parser, options), []
    print("Estimates for an H100 from its machine code. They are not measurements.")
    try:
        sass.nvdisasm()
        for case in chosen:
            reports.append(done := report(case, options.precision or "bfloat16", options.measure))
            table = [] if options.summary else done.table(options.bounds)
            print(f"\n{done.title}", *table, *done.summary(), sep="\n", flush=True)
    except (sass.Unavailable, cw.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if options.json:
        totals = {x.title: {"total": x.total, "generated": x.seconds(False)} for x in reports}
        options.json.write_text(json.dumps(totals, indent=1))
    broken = [x.title for x in reports if not x.is_within_limits]
    print(f"\nLimits are broken in: {'; '.join(broken)}" if broken else "\nNo limit is broken.")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
