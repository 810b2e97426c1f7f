"""Starts jobs on this machine. `python -m tests.ranks.launch cuda` checks a rank on each GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import cudnnwrap as cw
from benchmarks.ranks import find_mpiexec

ROOT = Path(__file__).parents[2]
MPIEXEC = importlib.util.find_spec("mpi4py") and find_mpiexec()


def start(count, *arguments):
    """Python with these arguments, `count` times."""
    launcher = [MPIEXEC, "-n", count] if count > 1 else []
    return subprocess.Popen(
        list(map(str, [*launcher, sys.executable, *arguments])),
        cwd=ROOT,
        env={name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(job, seconds=600):
    """Its status and output."""
    with job:
        try:
            output = job.communicate(timeout=seconds)[0]
        except BaseException:
            job.terminate()  # mpiexec passes it on
            raise
    return job.returncode, output


def run(count, *arguments):
    return finish(start(count, *arguments))


def main(device):
    count = 2 if device == "cpu" else len(cw.survey().devices)
    if count > 1 and not MPIEXEC:
        sys.exit(f"{count} ranks need mpi4py and mpiexec")
    status, output = run(count, "-m", "tests.ranks.job", device)
    print(output)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
