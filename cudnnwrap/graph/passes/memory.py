"""Places a program's temporary values in one arena, reusing what is no longer needed."""

import bisect
from collections.abc import Sequence

from cudnnwrap.graph.node import Node
from cudnnwrap.graph.passes.fusion import Step
from cudnnwrap.runtime.pool import padded

_OVERLAP = 2
"""In steps."""
_SMALLER = 64


def place_temporaries(
    steps: Sequence[Step], lasting: set[Node], on_side_branch: Sequence[bool]
) -> tuple[dict[Node, int], int]:
    """The offset of each value that is not among the `lasting`, and the arena's size.

    A step that runs `aside` keeps its operands for a while, or their reuse would wait for it.
    """
    lives: dict[Node, tuple[int, int]] = {}
    for time, step in enumerate(steps):
        for value in (place.base for place in step.places if place.base not in lasting):
            first, last = lives.get(value, (time, time))
            lives[value] = first, max(time + _OVERLAP * on_side_branch[time], last)
    # Among large values, small ones that live long would keep the gaps from joining.
    least = max((value.descriptor.nbytes for value in lives), default=0) // _SMALLER
    offsets: dict[Node, int] = {}
    size = 0
    for large in (True, False):
        alike = {x: life for x, life in lives.items() if (x.descriptor.nbytes >= least) == large}
        size = _place(alike, offsets, size)
    return offsets, size


def _place(lives: dict[Node, tuple[int, int]], offsets: dict[Node, int], size: int) -> int:
    """Adds their offsets, beyond `size`, and returns the new size."""
    gaps: list[tuple[int, int]] = []
    """The start and the end of each free stretch below `size`, in order."""
    events = [(time, dies, x) for x, life in lives.items() for dies, time in enumerate(life)]
    for _, dies, value in sorted(events, key=lambda event: event[:2]):
        nbytes = padded(value.descriptor.nbytes)
        if dies:
            _free(gaps, offsets[value], offsets[value] + nbytes)
        else:
            offsets[value] = _take(gaps, nbytes, size)
            size = max(size, offsets[value] + nbytes)
    return size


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
