"""Python in a process of its own, under the fake GPU's launcher."""

import os
import subprocess
import sys
from pathlib import Path

from tests.tools import need_compiler, need_cuda_wheels

ROOT = Path(__file__).parents[3]


def launched(*arguments, options=(), cwd=ROOT, **variables):
    """Runs `python -m tests.fake_gpu OPTIONS python ARGUMENTS`, with more environment variables."""
    need_compiler()
    need_cuda_wheels()
    command = [sys.executable, "-m", "tests.fake_gpu", *options, sys.executable, *arguments]
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
