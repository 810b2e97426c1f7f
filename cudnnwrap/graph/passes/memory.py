"""Places a program's temporary values in one arena, reusing what is no longer needed."""

import bisect
from collections.abc import Sequence

from cudnnwrap.core.pool import padded
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.passes.fusion import Step


def place_temporaries(steps: Sequence[Step], lasting: set[Node]) -> tuple[dict[Node, int], int]:
    """The offset of each value that is not among the `lasting`, and the arena's size."""
    last_use = {place.base: time for time, step in enumerate(steps) for place in step.places}
    offsets: dict[Node, int] = {}
    gaps: list[tuple[int, int]] = []
    """The start and the end of each free stretch below `size`, in order."""
    size = 0
    for time, step in enumerate(steps):
        values = [x for x in dict.fromkeys(p.base for p in step.places) if x not in lasting]
        for value in (x for x in values if x not in offsets):
            offsets[value] = _take(gaps, padded(value.descriptor.nbytes), size)
            size = max(size, offsets[value] + padded(value.descriptor.nbytes))
        for value in (x for x in values if last_use[x] == time):
            _free(gaps, offsets[value], offsets[value] + padded(value.descriptor.nbytes))
    return offsets, size


def _take(gaps: list[tuple[int, int]], nbytes: int, size: int) -> int:
    """From the tightest gap, or else at the end."""
    fitting = [(end - start, at) for at, (start, end) in enumerate(gaps) if end - start >= nbytes]
    if not fitting:
        return gaps.pop()[0] if gaps and gaps[-1][1] == size else size
    start, end = gaps[at := min(fitting)[1]]
    gaps[at : at + 1] = [(start + nbytes, end)] * (start + nbytes < end)
    return start


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect.bisect(gaps, (start, end))
    if at < len(gaps) and gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        start, at = gaps.pop(at - 1)[0], at - 1
    gaps.insert(at, (start, end))
