"""Time training steps beside PyTorch and JAX, and print a Markdown table."""

import argparse
import sys

from benchmarks.compare import HEADER, SIDES, compare
from benchmarks.workloads import WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument(
        "--sides", nargs="+", choices=SIDES, help="default: all that fit the device"
    )
    parser.add_argument("--peer-python", default=sys.executable, help="one that has the peers")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    sides = options.sides or [s for s in SIDES if options.device != "cpu" or "CUDA" not in s]
    print(*HEADER, sep="\n", flush=True)
    problems = []
    for workload in options.workloads:
        rows, more = compare(
            workload, options.device, options.precision, sides, options.peer_python, options.rounds
        )
        print(*rows, sep="\n", flush=True)
        problems += more
    for problem in problems:
        print(f"\n{problem}")
    return bool(problems)


sys.exit(main())
