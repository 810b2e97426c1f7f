"""The throughput of several one-thread ranks on the CPU, over that of one process of one thread.

Each rank has the workload's whole batch. The two sides alternate, and the median ratio counts.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import cudnnwrap as cw
import layers
from benchmarks.workloads import WORKLOADS, Workload

_WARM_UP_STEPS = 4
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def find_mpiexec() -> str | None:
    """The mpiexec of this Python environment, or else the one on the PATH."""
    return shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


def _images_per_second(workload: Workload, steps: int) -> float:
    world = cw.distributed.init()
    with cw.Handler("cpu", seed=0):
        net = layers.Sequential(*workload.build(layers))
        adam = layers.Adam(net.parameters())
        trainer = layers.DataParallel(adam, world) if world.size > 1 else adam
        batch = [cw.tensor(x) for x in workload.batch("cpu")]

        @cw.jit
        def step(images: cw.Tensor, labels: cw.Tensor) -> None:
            cw.cross_entropy(net(images), labels).backward()
            trainer.step()

        seconds = []
        for _ in range(_WARM_UP_STEPS + steps):
            started = time.perf_counter()
            step(*batch)
            seconds.append(time.perf_counter() - started)
    slowest = max(world.all_gather_objects(statistics.median(seconds[_WARM_UP_STEPS:])))
    return world.size * len(batch[1]) / slowest


def _measure(launcher: list[str], options: argparse.Namespace) -> float:
    side = ["-m", "benchmarks.ranks", "--side", f"--workload={options.workload}"]
    command = [*launcher, sys.executable, *side, f"--steps={options.steps}"]
    root, environment = Path(__file__).parents[1], os.environ | _ONE_THREAD
    return float(subprocess.check_output(command, cwd=root, env=environment).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="vgg")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="timed in each round")
    parser.add_argument("--side", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.ranks - 1, options.rounds, options.steps) < 1:
        parser.error("it needs two ranks, a round and a step at least")
    if options.side:
        rate = _images_per_second(WORKLOADS[options.workload], options.steps)
        if not cw.distributed.init().rank:
            print(rate)
        return
    if not (mpiexec := find_mpiexec()):
        parser.error("there is no mpiexec: pip install mpi4py mpich")
    ratios = []
    for _ in range(options.rounds):
        one, all_ = (_measure(each, options) for each in ([], [mpiexec, "-n", str(options.ranks)]))
        ratios.append(all_ / one)
        print(f"1 process {one:,.1f} images/s, {options.ranks} ranks {all_:,.1f}", flush=True)
    print(
        f"{options.workload}: {options.ranks} one-thread ranks have "
        f"{statistics.median(ratios):.2f}x the throughput of one "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
