"""Moves library calls whose results are not needed soon, such as filter gradients, to a branch."""

from collections.abc import Sequence

from cudnnwrap.graph.node import Node
from cudnnwrap.graph.passes.fusion import Step
from cudnnwrap.runtime.stream import BranchPlacement

Span = tuple[int, int, int]
"""The number of a memory, an offset in it, and a size."""
_SOON = 2


def choose_branch(steps: Sequence[Step]) -> list[bool]:
    """For each step, whether it runs on the side branch."""
    first_read: dict[Node, int] = {}
    on_side_branch = []
    for time, step in reversed(list(enumerate(steps))):
        call = step.what
        may_move = isinstance(call, Node) and not call.op.ordered
        on_side_branch.append(
            may_move and first_read.get(step.places[-1].base, len(steps)) > time + _SOON
        )
        first_read.update((place.base, time) for place in step.places)
    return on_side_branch[::-1]


def order_branches(
    on_side_branch: Sequence[bool],
    reads: Sequence[Sequence[Span]],
    writes: Sequence[Sequence[Span]],
) -> list[BranchPlacement]:
    """Each step waits for the last one of the other branch that it must not run beside."""
    placements = []
    unawaited: tuple[list[int], list[int]] = ([], [])
    for time, branch in enumerate(on_side_branch):
        others, after = unawaited[not branch], None
        for position, other in reversed(list(enumerate(others))):
            if _meet(writes[other], [*reads[time], *writes[time]]) or _meet(
                reads[other], writes[time]
            ):
                after, others[:] = other, others[position + 1 :]
                break
        unawaited[branch].append(time)
        placements.append(BranchPlacement(branch, after))
    return placements


def _meet(these: Sequence[Span], those: Sequence[Span]) -> bool:
    return any(m == n and a < b + t and b < a + s for m, a, s in these for n, b, t in those)
