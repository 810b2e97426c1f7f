"""Each step's estimate, from its launches and library calls, and the limits that it must keep."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.gpu_model import h100
from benchmarks.gpu_model.kernel import KernelEstimate
from benchmarks.gpu_model.launch import Launch
from benchmarks.gpu_model.recording import RecordedStep

LARGE_BYTES, LEAST_SECTOR_USE, MOST_SLOWDOWN = 16e6, 0.75, 1.5
"""A kernel that moves this many bytes must keep the other two limits."""
MOST_FINISHING_SECONDS = 5e-6


@dataclass(frozen=True)
class Part:
    """A kernel's launch, a memset or copy, or all the library calls of a step."""

    label: str
    nbytes: int
    bound: str
    seconds: float
    is_library: bool = False
    kernel: KernelEstimate | None = field(default=None, hash=False)
    broken: tuple[str, ...] = ()
    """The limits that it breaks."""


def parts_of(
    step: RecordedStep, estimates: Mapping[Launch, KernelEstimate], allows_tf32: bool
) -> list[Part]:
    parts = []
    if step.library_calls:
        kind = "bfloat16" if step.is_half else "tf32" if allows_tf32 else "float32"
        seconds, bound = max(
            (2 * step.multiplications / h100.FLOPS[kind], "library, flops"),
            (step.operand_bytes / h100.LIBRARY_RATE, "library, bytes"),
        )
        seconds += step.library_calls * h100.LIBRARY_LAUNCH
        parts.append(Part(step.label, step.operand_bytes, bound, seconds, is_library=True))
    for nbytes in step.transfers:
        seconds = nbytes / h100.DRAM_RATE + h100.LAUNCH
        parts.append(Part(f"(memset or copy) {step.label}", nbytes, "dram", seconds))
    for number, launch in enumerate(step.launches):
        kernel = estimates[launch]
        finishes = "finish" in launch.name or (number > 0 and not step.is_call)
        label = f"({launch.name}) {step.label}" if parts or step.launches[1:] else step.label
        broken = tuple(broken_limits(kernel, finishes))
        parts.append(
            Part(label, kernel.nbytes, kernel.bound, kernel.seconds, False, kernel, broken)
        )
    return parts or [Part(step.label, 0, "unknown", 0.0, broken=("none of its work was seen",))]


def slowdown(kernel: KernelEstimate) -> float:
    """Its worst bound, over the time of its bytes at the rate of DRAM."""
    return kernel.bounds[kernel.bound] / (max(kernel.nbytes, 1) / h100.DRAM_RATE)


def broken_limits(kernel: KernelEstimate, finishes_reduction: bool) -> list[str]:
    if kernel.failure:
        return [f"it cannot be walked: {kernel.failure}"]
    broken, is_large = [], kernel.nbytes >= LARGE_BYTES
    if is_large and kernel.sector_use < LEAST_SECTOR_USE:
        broken.append(f"it uses {kernel.sector_use:.0%} of each sector")
    if is_large and slowdown(kernel) > MOST_SLOWDOWN:
        broken.append(f"{kernel.bound} takes {slowdown(kernel):.2f} times as long as its bytes")
    if finishes_reduction and kernel.seconds > MOST_FINISHING_SECONDS:
        broken.append(f"it takes {kernel.seconds * 1e6:.1f} µs to finish a reduction")
    return broken
