"""Lets kernels that do not depend on each other share a launch, which is horizontal fusion."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from cudnnwrap.graph.node import Node
from cudnnwrap.graph.step import KernelStep, Step
from cudnnwrap.ir.kernel import Kernel

_LARGEST_TO_MOVE = 1 << 20
"""A kernel on more elements is not moved past another step, since its values would live longer."""


@dataclass
class _Launch:
    steps: list[Step]
    fullness: float
    """The part of one launch's capacity that the steps take. At 1 nothing can join them."""

    def as_step(self) -> Step:
        if len(self.steps) == 1:
            return self.steps[0]
        return KernelStep(
            reads=[ref for step in self.steps for ref in step.reads],
            writes=[ref for step in self.steps for ref in step.writes],
            kernels=tuple(map(_only_kernel, self.steps)),
            scopes=tuple(scope for step in self.steps for scope in step.scopes),
        )


def _only_kernel(step: Step) -> Kernel:
    assert isinstance(step, KernelStep) and isinstance(step.kernels[0], Kernel)
    return step.kernels[0]


def merge_launches(steps: Sequence[Step], fraction_of: Callable[[Kernel], float]) -> list[Step]:
    """Each kernel joins the launch before it or, failing that, the one after it.

    `fraction_of` gives the part of a launch's capacity that a kernel takes.
    """
    launches = [
        _Launch([step], fraction_of(_only_kernel(step)) if isinstance(step, KernelStep) else 1)
        for step in steps
    ]
    if all(launch.fullness >= 1 for launch in launches):
        return list(steps)
    launches = _join_previous(launches)
    launches = _join_previous(reversed(launches))
    return [launch.as_step() for launch in reversed(launches)]


def _join_previous(launches: Iterable[_Launch]) -> list[_Launch]:
    """Merges each launch into the latest that has room, unless it depends on one from there on.

    Two steps depend on each other if one writes what the other uses, so this also works in reverse.
    """
    joined: list[_Launch] = []
    last_used_in: dict[Node, int] = {}
    last_written_in: dict[Node, int] = {}
    with_room = -1
    for launch in launches:
        read = [ref.base for step in launch.steps for ref in step.reads]
        written = [ref.base for step in launch.steps for ref in step.writes]
        dependencies = [last_written_in.get(x, -1) for x in read]
        dependencies += [last_used_in.get(x, -1) for x in written]
        is_adjacent = with_room == len(joined) - 1
        if (
            with_room > max(dependencies, default=-1)
            and (is_adjacent or all(x.size <= _LARGEST_TO_MOVE for x in read + written))
            and joined[with_room].fullness + launch.fullness <= 1
        ):
            position = with_room
            joined[position].steps += launch.steps
            joined[position].fullness += launch.fullness
        else:
            position = len(joined)
            joined.append(launch)
            if launch.fullness < 1:
                with_room = position
        last_written_in.update(dict.fromkeys(written, position))
        for x in read + written:
            last_used_in[x] = max(position, last_used_in.get(x, -1))
    return joined
