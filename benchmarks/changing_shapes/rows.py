"""Runs the sides, and makes the rows of the table from what they measured."""

import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.changing_shapes.side import WARM_UP_SIZES, Pass
from benchmarks.compare import ROOT, Comparison, environment_with_caches
from benchmarks.side import ANSWER
from benchmarks.table import losses_agree, milliseconds

HEADER = [
    "| Network | Row | Ours, ms | Beside | Its ms | Ratio | Target | Met | Compiles | Peak MB |",
    "|---" * 10 + "|",
]
_LEAST_PLAIN_SPEED = 0.8
_MOST_FIRST_PASS, _MOST_SECOND_PASS, _MOST_TINY = 1.2, 1.3, 1.5
_CHECKED_STEPS = 2 * WARM_UP_SIZES
"""Over more steps, rounding lets any two sides drift apart."""
_TINY_ROUNDS = 7


class SideFailedError(Exception):
    """A side crashed, hung, or reached other losses than ours."""


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _time_cells(ours: float, beside: str, theirs: float, most: float) -> list[str]:
    """The cells of a row whose target is our time over the other's."""
    times = [milliseconds(ours), beside, milliseconds(theirs)]
    met = "yes" if ours <= most * theirs else "no"
    return [*times, f"{ours / theirs:.2f}x the time", f"at most {most}x", met]


def _check_losses(what: str, ours: list[float], theirs: list[float]) -> None:
    ours, theirs = ours[:_CHECKED_STEPS], theirs[:_CHECKED_STEPS]
    if not losses_agree(ours, theirs):
        raise SideFailedError(f"{what} reaches the losses {theirs}, and our plain step {ours}")


@dataclass
class Rows:
    """Each method measures some rows. A side that two of them need runs only once."""

    device: str
    peer_python: str
    count: int
    """The number of different sizes."""
    limit: float
    """The seconds that a side may take, before it counts as hung."""
    _measured: dict[tuple[str, str], list[Pass]] = field(default_factory=dict)

    def plain(self, network: str) -> list[str]:
        unseen, peers = self._passes("plain", network)[1], self._checked("pytorch", network)[1]
        ours, theirs = statistics.mean(unseen.seconds), statistics.mean(peers.seconds)
        times = milliseconds(ours), "PyTorch eager", milliseconds(theirs)
        met = "yes" if theirs >= _LEAST_PLAIN_SPEED * ours else "no"
        ratios = f"{theirs / ours:.2f}x the speed", f"at least {_LEAST_PLAIN_SPEED}x", met
        megabytes = round(unseen.peak_bytes / 1e6)
        return [_row(network, "plain, unseen sizes", *times, *ratios, unseen.compiles, megabytes)]

    def jit(self, network: str) -> list[str]:
        def mean(*passes: Pass) -> float:
            return statistics.mean(seconds for each in passes for seconds in each.seconds)

        *first, second = self._checked("jit", network)
        plain, repeated = self._passes("plain", network), self._passes("repeated", network)
        return [
            _row(
                network,
                "jit, first pass",
                *_time_cells(mean(*first), "our plain first pass", mean(*plain), _MOST_FIRST_PASS),
                sum(each.compiles for each in first),
                round(first[-1].peak_bytes / 1e6),
            ),
            _row(
                network,
                "jit, second pass",
                *_time_cells(mean(second), "jit at one size", mean(*repeated), _MOST_SECOND_PASS),
                second.compiles,
                round(second.peak_bytes / 1e6),
            ),
        ]

    def tiny(self, workload: str) -> list[str]:
        comparison = Comparison(workload, self.device, "float32", self.peer_python, self.limit)
        measured, problems = comparison.measure(["cudnnwrap plain", "PyTorch eager"], _TINY_ROUNDS)
        if problems:
            raise SideFailedError("\n".join(problems))
        plain, peer = measured.values()
        _check_losses(f"On {workload}, pytorch", plain.losses, peer.losses)
        ours, theirs = statistics.median(plain.rounds), statistics.median(peer.rounds)
        cells = _time_cells(ours, "PyTorch eager", theirs, _MOST_TINY)
        return [_row(workload, "plain, one size", *cells, "", round(plain.peak_bytes / 1e6))]

    def _checked(self, side: str, network: str) -> list[Pass]:
        """The side's passes, if it reaches the losses of our plain step."""
        ours, theirs = (
            [loss for each in self._passes(name, network) for loss in each.losses][: self.count]
            for name in ("plain", side)
        )
        _check_losses(f"On {network}, {side}", ours, theirs)
        return self._passes(side, network)

    def _passes(self, side: str, network: str) -> list[Pass]:
        if (side, network) not in self._measured:
            self._measured[side, network] = self._run(side, network)
        return self._measured[side, network]

    def _run(self, side: str, network: str) -> list[Pass]:
        """Runs a side with empty caches."""
        python = self.peer_python if side == "pytorch" else sys.executable
        arguments = [side, network, self.device, str(self.count)]
        with tempfile.TemporaryDirectory() as caches:
            try:
                done = subprocess.run(
                    [python, "-m", "benchmarks.changing_shapes.side", *arguments],
                    capture_output=True,
                    text=True,
                    cwd=ROOT,
                    env=environment_with_caches(Path(caches)),
                    timeout=self.limit,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                raise SideFailedError(f"{side} took over {self.limit:g} s on {network}") from None
        if done.returncode:
            raise SideFailedError(f"{side} failed on {network}:\n{done.stderr}")
        answer = done.stdout.partition(ANSWER)[2].splitlines()[0]
        return [Pass(*fields) for fields in json.loads(answer)]
