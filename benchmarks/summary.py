"""Our `jit` beside the best peer of each workload, and the means that the CPU's targets are for."""

import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benchmarks.table import Measurement, losses_agree, milliseconds
from benchmarks.workloads import WORKLOADS

OURS = "cudnnwrap jit"
_NEAR_LOWER_BOUND = 1.15
"""A workload that takes no more than this times its lower bound has met its own minimum."""
_LEAST_COLD_RATIO = 4


class Target(NamedTuple):
    trains: bool
    precision: str
    mean: float
    least: float


_TARGETS = {
    "Training, float32": Target(True, "float32", 2, 1.2),
    "Training under autocast": Target(True, "bfloat16", 1.5, 1),
    "Inference at batch 1, float32": Target(False, "float32", 1.2, 1),
}


class Outcome(NamedTuple):
    """One workload at one precision, with the sides that were timed and reached our losses."""

    workload: str
    precision: str
    sides: Mapping[str, Measurement]

    @classmethod
    def of(
        cls, workload: str, precision: str, sides: Mapping[str, Measurement]
    ) -> "Outcome | None":
        """None unless both our `jit` and a peer are left."""
        timed = {name: side for name, side in sides.items() if side.rounds}
        if OURS not in timed:
            return None
        ours = timed[OURS].losses
        agreeing = {k: x for k, x in timed.items() if losses_agree(ours, x.losses, precision)}
        outcome = cls(workload, precision, agreeing)
        return outcome if outcome.peers else None

    @property
    def peers(self) -> list[str]:
        return [name for name in self.sides if not name.startswith("cudnnwrap")]

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.seconds)

    def seconds(self, side: str) -> float:
        return statistics.median(self.sides[side].rounds)

    @property
    def ratio(self) -> float:
        return self.seconds(self.best_peer) / self.seconds(OURS)

    @property
    def is_near_lower_bound(self) -> bool:
        return self.seconds(OURS) <= _NEAR_LOWER_BOUND * (self.sides[OURS].lower_bound or 0)

    @property
    def pytorch_bytes(self) -> int | None:
        """The peak of PyTorch in its most frugal mode."""
        peaks = [x.peak_bytes for name, x in self.sides.items() if "torch" in name.lower()]
        return min(peaks, default=None)

    @property
    def cold_ratio(self) -> float | None:
        """How many times sooner our first step ends than that of `torch.compile`."""
        compiled = self.sides.get("torch.compile")
        return compiled.starts[0] / self.sides[OURS].starts[0] if compiled else None


def summary(outcomes: list[Outcome], has_targets: bool) -> Iterator[str]:
    """The lines of a table of the workloads and, for a CPU, of one of the targets."""
    yield (
        "| Workload | Ours, ms | Lower bound | Best peer | Its ms | Over ours "
        "| Peak MB: ours, PyTorch's | Cold, s | torch.compile's over ours |"
    )
    yield "|---" * 9 + "|"
    for each in outcomes:
        ours, peer, peak = each.sides[OURS], each.best_peer, each.pytorch_bytes
        yield (
            f"| {each.workload}, {each.precision} | {milliseconds(each.seconds(OURS))} "
            f"| {milliseconds(ours.lower_bound) if ours.lower_bound else ''} "
            f"| {peer} | {milliseconds(each.seconds(peer))} | {each.ratio:.2f} "
            f"| {ours.peak_bytes / 1e6:.0f}{f', {peak / 1e6:.0f}' if peak else ''} "
            f"| {ours.starts[0]:.1f} | {f'{each.cold_ratio:.1f}' if each.cold_ratio else ''} |"
        )
    if has_targets:
        yield from _targets(outcomes)


def _targets(outcomes: list[Outcome]) -> Iterator[str]:
    yield "\n| Best peer over ours | Workloads | Geometric mean | Target | Below the least | Met |"
    yield "|---" * 6 + "|"
    for name, (trains, precision, mean, least) in _TARGETS.items():
        wanted = [key for key, workload in WORKLOADS.items() if workload.trains is trains]
        found = [x for x in outcomes if x.workload in wanted and x.precision == precision]
        if found:
            measured = statistics.geometric_mean(x.ratio for x in found)
            below = [x.workload for x in found if x.ratio < least and not x.is_near_lower_bound]
            yield (
                f"| {name} | {len(found)} of {len(wanted)} | {measured:.2f} "
                f"| {mean}, none below {least} | {', '.join(below) or 'none'} "
                f"| {'yes' if measured >= mean and not below else 'no'} |"
            )
    heavier = [
        x for x in outcomes if x.pytorch_bytes and x.sides[OURS].peak_bytes > x.pytorch_bytes
    ]
    later = [x for x in outcomes if x.cold_ratio and x.cold_ratio < _LEAST_COLD_RATIO]
    for what, missed in (
        ("More memory than PyTorch", heavier),
        (f"A cold start less than {_LEAST_COLD_RATIO} times sooner than torch.compile's", later),
    ):
        yield f"\n{what}: {'; '.join(f'{x.workload}, {x.precision}' for x in missed) or 'none'}."
