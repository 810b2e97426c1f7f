"""The tape: each tensor points to the entry for the call that made it, and that to its inputs.

A tensor's history is all that can be reached in this way. It ends in variables and barriers.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.errors import StateError
from cudnnwrap.base.toposort import toposort

_serials = itertools.count(1)
_ALWAYS_WANTED: frozenset[Any] = frozenset([None])

GradEdge = tuple[Any, int]
"""Where a tensor comes from: a tape entry, a variable or a barrier, and which output of it."""
Pullback = Callable[[Sequence[Any], Sequence[Any], tuple[bool, ...]], Sequence[Any]]
"""From (inputs, the outputs' cotangents, which inputs are wanted) to the wanted cotangents."""


class TapeEntry:
    """One call, with so many `outputs`. A placeholder has an entry with no inputs."""

    __slots__ = ("inputs", "outputs", "pullback", "recipe", "scopes", "serial")

    def __init__(
        self, inputs: Sequence[Any], outputs: int, pullback: Pullback, recipe: Any = None
    ) -> None:
        self.inputs, self.outputs, self.pullback = inputs, outputs, pullback
        self.serial = next(_serials)
        self.recipe = recipe
        """Its function and options, with which `cw.compile` can do it again."""
        self.scopes: frozenset[Any] = frozenset() if inputs else _ALWAYS_WANTED
        """The transforms whose arguments it depends on, and None for a variable or placeholder."""
        for x in inputs:
            if x._grad_edge and (scopes := _scopes(x._grad_edge[0])) is not self.scopes:
                self.scopes = self.scopes | scopes if self.scopes else scopes


def _scopes(source: Any) -> frozenset[Any]:
    return source.scopes if type(source) is TapeEntry else _ALWAYS_WANTED


def is_wanted(source: Any) -> bool:
    """Whether a derivative can still be taken through an entry, a variable or a barrier."""
    return any(scope is None or scope.running for scope in _scopes(source))


class TransformScope:
    """One use of `grad` or its kin. It is `running` during the call of its function."""

    def __init__(self) -> None:
        self.serial, self.running = next(_serials), False

    def watch(self, x: Any) -> Any:
        """The same value, with a history that starts here and leads on to any that it had."""
        watched = x.detach()
        entry = TapeEntry([x], 1, lambda inputs, given, wanted: given, (lambda same: same, ()))
        entry.scopes |= {self}
        watched._grad_edge = entry, 0
        return watched


@dataclass(frozen=True)
class Barrier:
    """Marks where a history was cut off. A derivative that gets here raises, with the `reason`."""

    reason: str


def _history(roots: Sequence[Any], since: int) -> list[Any]:
    """The entries, variables and barriers behind `roots`, oldest first, back to serial `since`."""

    def sources(source: Any) -> list[Any]:
        if type(source) is not TapeEntry or source.serial <= since:
            return []
        return [x._grad_edge[0] for x in source.inputs if x._grad_edge]

    return toposort([root._grad_edge[0] for root in roots if root._grad_edge], sources)


def entries_behind(root: Any) -> list[TapeEntry]:
    return [source for source in _history([root], 0) if type(source) is TapeEntry]


def variables_behind(root: Any) -> list[Any]:
    return [x for x in _history([root], 0) if not isinstance(x, (TapeEntry, Barrier))]


def cotangents(
    roots: Sequence[Any], seeds: Sequence[Any], targets: Sequence[Any], since: int = 0
) -> list[Any]:
    """Walks the tape backwards from `roots`, whose cotangents are `seeds`.

    Returns the cotangent at each edge of `targets`, or None. No target may be older than `since`.
    """
    history = _history(roots, since)
    target_keys = {(id(source), number) for source, number in targets}
    active = {key for key, _ in target_keys}  # the ids of all that lead to a target
    for source in history:
        if isinstance(source, Barrier) and not since:
            raise StateError(source.reason)
        if type(source) is TapeEntry and any(
            x._grad_edge and id(x._grad_edge[0]) in active for x in source.inputs
        ):
            active.add(id(source))

    totals: dict[tuple[int, int], Any] = {}

    def add(edge: GradEdge, g: Any) -> None:
        key = id(edge[0]), edge[1]
        totals[key] = totals[key] + g if key in totals else g

    for root, seed in zip(roots, seeds):
        if root._grad_edge:
            add(root._grad_edge, seed)
    for entry in (x for x in reversed(history) if type(x) is TapeEntry and id(x) in active):
        keys = [(id(entry), number) for number in range(entry.outputs)]
        given = [totals.get(key) if key in target_keys else totals.pop(key, None) for key in keys]
        wanted = tuple([bool(x._grad_edge) and id(x._grad_edge[0]) in active for x in entry.inputs])
        if any(wanted) and any(g is not None for g in given):
            found = entry.pullback(entry.inputs, given, wanted)
            for x, g in zip(itertools.compress(entry.inputs, wanted), found):
                add(x._grad_edge, g)
    return [totals.get((id(source), number)) for source, number in targets]
