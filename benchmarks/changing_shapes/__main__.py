"""Time training on sizes that change at every step, with empty caches, as a Markdown table."""

import argparse
import sys

from benchmarks.changing_shapes.networks import NETWORKS
from benchmarks.changing_shapes.rows import HEADER, Rows, SideFailedError
from benchmarks.changing_shapes.side import WARM_UP_SIZES

_ROWS = ("plain", "jit", "tiny")
_MOST_SIZES = min(len(network.all_sizes) for network in NETWORKS.values())


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.changing_shapes", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=_ROWS)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--sizes", type=int, default=_MOST_SIZES, help="how many different ones")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has PyTorch")
    parser.add_argument("--limit", type=float, default=600, help="seconds that count as a hang")
    options = parser.parse_args()
    if not WARM_UP_SIZES < options.sizes <= _MOST_SIZES:
        parser.error(f"--sizes must be from {WARM_UP_SIZES + 1} to {_MOST_SIZES}")
    rows = Rows(options.device, options.peer_python, options.sizes, options.limit)
    print(*HEADER, sep="\n", flush=True)
    problems = []
    for row in options.rows:
        for network in ["tiny"] if row == "tiny" else options.networks:
            try:
                print(*getattr(rows, row)(network), sep="\n", flush=True)
            except SideFailedError as error:
                problems.append(error)
    for problem in problems:
        print(f"\n{problem}")
    return bool(problems)


sys.exit(main())
