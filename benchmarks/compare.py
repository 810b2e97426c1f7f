"""Times a workload on all sides: in alternating rounds on the CPU, and one by one on a GPU."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.table import Measurement
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
SIDES = {
    "cudnnwrap jit": ("ours", "jit"),
    "cudnnwrap jit on NumPy alone": ("ours", "numpy"),
    "cudnnwrap plain": ("ours", "plain"),
    "PyTorch eager": ("pytorch", "eager"),
    "torch.compile": ("pytorch", "compile"),
    "torch.compile in a CUDA graph": ("pytorch", "graph"),
    "JAX jit": ("jax_", "jit"),
    "ONNX Runtime": ("engines", "onnxruntime"),
    "OpenVINO": ("engines", "openvino"),
}
"""The implementations that are compared: each one's module in this package, and its mode."""
ENVIRONMENT = {
    k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
}
"""Without the two variables that would limit OpenBLAS to an older processor's kernels."""
ONLY_AVX2 = {
    "CUDNNWRAP_MAX_CPU_ISA": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # in PyTorch and OpenVINO
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
"""What keeps each library from wider instructions."""
_CACHES = (
    "CUDNNWRAP_CACHE",
    "CUDA_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "JAX_COMPILATION_CACHE_DIR",
    "ONNX_EXPORTS",
)


def sides_on(device: str, workload: str, precision: str) -> list[str]:
    """The names of the sides that can run this workload."""
    own, excluded = WORKLOADS[workload], ["CUDA" if device == "cpu" else "NumPy"]
    if own.new_tokens:  # `generate` always has a plan
        excluded.append("plain")
    if device != "cpu" or own.trains or own.new_tokens:
        excluded += ["ONNX", "OpenVINO"]
    elif precision != "float32":
        excluded.append("ONNX")
    return [side for side in SIDES if not any(word in side for word in excluded)]


def environment_with_caches(folder: Path) -> dict[str, str]:
    """The environment, with every library's compilation cache in `folder`."""
    return ENVIRONMENT | {name: str(folder / name) for name in _CACHES}


@dataclass(frozen=True)
class Comparison:
    """One workload at one precision on one device, to be timed on several sides."""

    workload: str
    device: str
    precision: str
    peer_python: str
    limit: float
    """The seconds that a side may take to answer, before it counts as hung."""

    def command(self, side: str) -> list[str]:
        module, mode = SIDES[side]
        python = sys.executable if module == "ours" else self.peer_python
        arguments = [module, mode, self.workload, self.device, self.precision, str(self.limit)]
        return [python, "-m", "benchmarks.side", *arguments]

    def measure(
        self, sides: Sequence[str], rounds: int
    ) -> tuple[dict[str, Measurement], list[str]]:
        """What each side measured, and which of them failed."""
        measured = {side: Measurement() for side in sides}
        # The sides of a large workload do not fit in a GPU's memory together.
        groups = [sides] if self.device == "cpu" else [[side] for side in sides]
        problems = []
        for group in groups:
            with ExitStack() as stack:
                processes = [self._start(side, measured[side], stack) for side in group]
                for _ in range(rounds):
                    for process in processes:
                        process.ask("round")
                if group[0] == sides[0]:
                    processes[0].ask("lower_bound")
            problems += [
                f"{side} failed on {self.workload} in {self.precision}:\n{process.failure}"
                for side, process in zip(group, processes)
                if process.failure
            ]
        return measured, problems

    def _start(self, side: str, measurement: Measurement, stack: ExitStack) -> "_Process":
        """Start a side twice, with empty caches and with full ones. Returns the running second."""
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cold = _Process(self.command(side), caches, measurement, self.limit)
        cold.close()
        if cold.failure:
            return cold
        warm = _Process(self.command(side), caches, measurement, self.limit)
        stack.callback(warm.close)
        warm.ask("losses")
        return warm


class _Process:
    """A side that has taken its first step. Once it has failed, it ignores requests."""

    def __init__(
        self, command: Sequence[str], caches: Path, measurement: Measurement, limit: float
    ) -> None:
        self.failure = ""
        self._measurement, self._limit, self._errors = measurement, limit, caches / "stderr"
        self._started = time.time()
        with self._errors.open("w") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                cwd=ROOT,
                env=environment_with_caches(caches),
            )
        self._read_answer()

    def _read_answer(self) -> None:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            self._measurement.read(line, self._started)
        else:
            self.close(early=True)

    def ask(self, request: str) -> None:
        if not self.failure:
            with contextlib.suppress(BrokenPipeError):  # the missing answer reports it
                print(request, file=self._process.stdin, flush=True)
            self._read_answer()
            time.sleep(0.1)  # its idle threads spin for a while, and would slow the next side

    def close(self, early: bool = False) -> None:
        if self._process.returncode is not None:
            return
        try:
            self._process.communicate(timeout=self._limit + 5)
        except subprocess.TimeoutExpired:
            self._process.kill()
        if (status := self._process.wait()) or early:
            self.failure = f"{self._errors.read_text(errors='replace')}(exit status {status})"
