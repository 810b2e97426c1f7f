"""Lets kernels that do not depend on each other share a launch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from cudnnwrap.graph.node import Node
from cudnnwrap.graph.passes.fusion import Step
from cudnnwrap.graph.passes.lowering import Place
from cudnnwrap.ir.kernel import Kernel

_MOST_TO_MOVE = 1 << 20
"""A kernel on more elements passes no other step, since its values would live longer."""


@dataclass
class _Launch:
    steps: list[Step]
    share: float

    def places(self) -> tuple[list[Place], list[Place]]:
        """Those that are only read, and those that are written."""
        splits = [
            (
                step.places,
                len(step.places) - (step.what.outputs if isinstance(step.what, Kernel) else 1),
            )
            for step in self.steps
        ]
        return (
            [place for places, at in splits for place in places[:at]],
            [place for places, at in splits for place in places[at:]],
        )

    def as_step(self) -> Step:
        if len(self.steps) == 1:
            return self.steps[0]
        kernels = tuple(step.what for step in self.steps if isinstance(step.what, Kernel))
        read, written = self.places()
        return Step(kernels, read + written, " | ".join(step.label for step in self.steps))


def share_launches(steps: Sequence[Step], share_of: Callable[[Kernel], float]) -> list[Step]:
    """Each kernel joins the one before it or, failing that, the one after it."""
    launches = [_Launch([x], share_of(x.what) if isinstance(x.what, Kernel) else 1) for x in steps]
    if all(launch.share >= 1 for launch in launches):
        return list(steps)
    return [launch.as_step() for launch in reversed(_join(reversed(_join(launches))))]


def _join(launches: Iterable[_Launch]) -> list[_Launch]:
    """Two steps keep their order if one writes what the other uses, so this works backwards too."""
    joined: list[_Launch] = []
    used_in: dict[Node, int] = {}
    written_in: dict[Node, int] = {}
    host = -1
    for launch in launches:
        read, written = ([place.base for place in places] for places in launch.places())
        after = max(
            [*(written_in.get(x, -1) for x in read), *(used_in.get(x, -1) for x in written), -1]
        )
        may_move = host == len(joined) - 1 or all(x.size <= _MOST_TO_MOVE for x in read + written)
        if host > after and may_move and joined[host].share + launch.share <= 1:
            position = host
            joined[host].steps += launch.steps
            joined[host].share += launch.share
        else:
            position = len(joined)
            joined.append(launch)
            host = position if launch.share < 1 else host
        written_in.update(dict.fromkeys(written, position))
        used_in.update((x, max(position, used_in.get(x, -1))) for x in read + written)
    return joined
