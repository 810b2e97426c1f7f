"""Gives each operand its place in memory. Temporaries share one arena, and reuse each other's."""

import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudnnwrap.graph.node import Node
from cudnnwrap.graph.step import MemoryRef, Step
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.pool import padded

ARENA = -1
"""The arena's number among a program's buffers, of which it is the last."""
_SIDE_BRANCH_STEPS = 2
"""A step on the side branch holds its operands this much longer, or reuse would wait for it."""
_SIZE_RATIO = 64
"""Values this many times smaller than the largest get their own part of the arena.

Among the large ones, a small one that lives long would keep the gaps around it from joining.
"""


class Span(NamedTuple):
    """Some bytes of one of a program's numbered buffers."""

    buffer: int
    offset: int
    nbytes: int


@dataclass
class MemoryPlan:
    numbers: dict[Node, int]
    """The number of the buffer of each input and each result."""
    result_sizes: list[int]
    """In bytes, of the buffers that follow the inputs."""
    arena_size: int
    spans: list[list[Span]]
    """For each step, where its operands are."""
    workspaces: list[Span]
    """For each step, its workspace. All steps of a branch share one, at the start of the arena."""
    on_side_branch: Sequence[bool]


def plan_memory(
    inputs: Sequence[Node],
    results: Sequence[Node],
    steps: Sequence[Step],
    operations: Sequence[Operation],
    on_side_branch: Sequence[bool],
) -> MemoryPlan:
    numbers = {node: number for number, node in enumerate(inputs)}
    new_results = list(dict.fromkeys(x.base for x in results if x.base not in numbers))
    numbers.update((node, number) for number, node in enumerate(new_results, len(inputs)))

    sizes = {False: 0, True: 0}
    for operation, branch in zip(operations, on_side_branch):
        sizes[branch] = max(sizes[branch], padded(operation.workspace_size))
    main, side = Span(ARENA, 0, sizes[False]), Span(ARENA, sizes[False], sizes[True])
    offsets, arena_size = place_temporaries(
        steps, numbers, on_side_branch, main.nbytes + side.nbytes
    )

    def span(ref: MemoryRef) -> Span:
        if ref.base in numbers:
            return Span(numbers[ref.base], ref.offset, ref.descriptor.nbytes)
        return Span(ARENA, offsets[ref.base] + ref.offset, ref.descriptor.nbytes)

    return MemoryPlan(
        numbers,
        [node.descriptor.nbytes for node in new_results],
        arena_size,
        [list(map(span, step.operands)) for step in steps],
        [side if branch else main for branch in on_side_branch],
        on_side_branch,
    )


def place_temporaries(
    steps: Sequence[Step], outside: Collection[Node], on_side_branch: Sequence[bool], start: int = 0
) -> tuple[dict[Node, int], int]:
    """The offset, from `start` on, of each value that is not `outside` the arena, and its size."""
    lifetimes: dict[Node, tuple[int, int]] = {}
    for time, step in enumerate(steps):
        until = time + _SIDE_BRANCH_STEPS if on_side_branch[time] else time
        for value in (ref.base for ref in step.operands if ref.base not in outside):
            first, last = lifetimes.get(value, (time, until))
            lifetimes[value] = first, max(until, last)
    limit = max((value.descriptor.nbytes for value in lifetimes), default=0) // _SIZE_RATIO
    large = {x: times for x, times in lifetimes.items() if x.descriptor.nbytes >= limit}
    small = {x: times for x, times in lifetimes.items() if x not in large}
    offsets: dict[Node, int] = {}
    size = _place(large, offsets, start)
    return offsets, _place(small, offsets, size)


def _place(lifetimes: dict[Node, tuple[int, int]], offsets: dict[Node, int], size: int) -> int:
    """Adds these values' offsets, from `size` on, and returns the arena's new size."""
    gaps: list[tuple[int, int]] = []
    """The start and the end of each free range below `size`, in order."""
    # Within one step, all values are allocated before any is freed.
    events = [(first, False, x) for x, (first, _) in lifetimes.items()]
    events += [(last, True, x) for x, (_, last) in lifetimes.items()]
    for _, is_freed, value in sorted(events, key=lambda event: event[:2]):
        nbytes = padded(value.descriptor.nbytes)
        if is_freed:
            _free(gaps, offsets[value], offsets[value] + nbytes)
        else:
            offsets[value] = _allocate(gaps, nbytes, size)
            size = max(size, offsets[value] + nbytes)
    return size


def _allocate(gaps: list[tuple[int, int]], nbytes: int, size: int) -> int:
    """The start of the tightest gap that fits, or else of the free space at the arena's end."""
    fitting = [(end - start, at) for at, (start, end) in enumerate(gaps) if end - start >= nbytes]
    if not fitting:
        return gaps.pop()[0] if gaps and gaps[-1][1] == size else size
    _, at = min(fitting)
    start, end = gaps.pop(at)
    if start + nbytes < end:
        gaps.insert(at, (start + nbytes, end))
    return start


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    """Adds a gap, joined with those on either side."""
    at = bisect.bisect(gaps, (start, end))
    if at < len(gaps) and gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))
