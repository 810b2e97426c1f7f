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
    taken: list[tuple[int, int]] = []
    size = 0
    for time, step in enumerate(steps):
        values = [x for x in dict.fromkeys(p.base for p in step.places) if x not in lasting]
        for value in (x for x in values if x not in offsets):
            nbytes = padded(value.descriptor.nbytes)
            offsets[value] = start = _tightest_gap(taken, nbytes)
            bisect.insort(taken, (start, start + nbytes))
            size = max(size, start + nbytes)
        for value in (x for x in values if last_use[x] == time):
            taken.remove((offsets[value], offsets[value] + padded(value.descriptor.nbytes)))
    return offsets, size


def _tightest_gap(taken: list[tuple[int, int]], nbytes: int) -> int:
    ends = [0, *(end for _, end in taken)]
    gaps = [(start - end, end) for end, (start, _) in zip(ends, taken) if start - end >= nbytes]
    return min(gaps)[1] if gaps else ends[-1]
