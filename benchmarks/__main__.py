"""Time the workloads beside their peers, and on the CPU all else too, as Markdown tables."""

import argparse
import compileall
import subprocess
import sys

from benchmarks.compare import ENVIRONMENT, ONLY_AVX2, ROOT, SIDES, Comparison, sides_on
from benchmarks.summary import Outcome, summary
from benchmarks.table import HEADER, PRECISIONS, Measurement, rows
from benchmarks.workloads import WORKLOADS


def _compare(
    options: argparse.Namespace, workload: str, precision: str
) -> tuple[dict[str, Measurement], list[str]]:
    """Prints a workload's rows. Returns what its sides measured, and what went wrong."""
    possible = sides_on(options.device, workload, precision)
    if options.avx2:  # it has no setting for that
        possible = [side for side in possible if side != "ONNX Runtime"]
    if not (sides := [side for side in options.sides or possible if side in possible]):
        return {}, []
    comparison = Comparison(workload, options.device, precision, options.peer_python, options.limit)
    measured, problems = comparison.measure(sides, options.rounds)
    lines, disagreements = rows(workload, precision, measured, sides[0])
    print(*lines, sep="\n", flush=True)
    return measured, problems + disagreements


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="these, and nothing else")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=PRECISIONS,
        help="default: float32, and bfloat16 for the workloads that train",
    )
    parser.add_argument("--avx2", action="store_true", help="hold all sides to AVX2")
    parser.add_argument(
        "--sides", nargs="+", choices=SIDES, help="default: all that fit the device"
    )
    parser.add_argument("--peer-python", default=sys.executable, help="one that has the peers")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--limit", type=float, default=600, help="seconds without an answer that count as a hang"
    )
    options = parser.parse_args()
    if options.device == "cpu" and "tf32" in (options.precision or ()):
        parser.error("only a GPU has TF32")
    for package in ("cudnnwrap", "layers"):  # as pip does when it installs, and did for the peers
        compileall.compile_dir(ROOT / package, quiet=1)
    print(*HEADER, sep="\n", flush=True)
    if options.avx2:
        ENVIRONMENT.update(ONLY_AVX2)
    problems, outcomes = [], []
    for precision in options.precision or ("float32", "bfloat16"):
        for workload in options.workloads or WORKLOADS:
            if options.precision or precision == "float32" or WORKLOADS[workload].trains:
                measured, more = _compare(options, workload, precision)
                problems += more
                if outcome := Outcome.of(workload, precision, measured):
                    outcomes.append(outcome)
    if outcomes:
        print("", *summary(outcomes, options.device == "cpu"), sep="\n", flush=True)
    if options.device == "cpu" and not options.workloads:
        others = {
            "calls": options.peer_python,
            "compile_time": sys.executable,
            "ranks": sys.executable,
        }
        for name, python in others.items():
            print(flush=True)
            if subprocess.call([python, "-m", f"benchmarks.{name}"], cwd=ROOT, env=ENVIRONMENT):
                problems.append(f"benchmarks.{name} failed")
    for problem in problems:
        print(f"\n{problem}")
    return bool(problems)


sys.exit(main())
