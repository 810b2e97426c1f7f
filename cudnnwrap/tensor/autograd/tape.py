"""The tape: each tensor points to the entry for the call that made it, and that to its inputs.

A tensor's history is all that can be reached in this way. It ends in variables and barriers.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.errors import StateError

_serials = itertools.count(1)
_NO_SCOPES: frozenset[Any] = frozenset()
_OUTSIDE_ANY_TRANSFORM: frozenset[Any] = frozenset([None])

GradEdge = tuple[Any, int]
"""Where a tensor comes from: a tape entry, a variable or a barrier, and which output of it."""
Pullback = Callable[[Sequence[Any], Sequence[Any], tuple[bool, ...]], Sequence[Any]]
"""From (inputs, the outputs' cotangents, which inputs are wanted) to the wanted cotangents."""


class TapeEntry:
    """One call; `outputs` counts its results. A placeholder has an entry with no inputs."""

    __slots__ = (
        *("can_repeat", "inner_types", "inputs", "outputs"),
        *("pullback", "recipe", "scopes", "serial"),
    )

    def __init__(
        self, inputs: Sequence[Any], outputs: int, pullback: Pullback, recipe: Any = None
    ) -> None:
        self.inputs, self.outputs, self.pullback = inputs, outputs, pullback
        self.serial = next(_serials)
        self.recipe = recipe
        """Its function and options, with which `cw.compile` can do it again."""
        self.can_repeat = False
        """Whether it was a plain call with no effect, so that its results need not be kept."""
        self.inner_types: Container[Any] = ()
        """If the call has a body, as a scan has, the types of the values in that."""
        scopes = _NO_SCOPES if inputs else _OUTSIDE_ANY_TRANSFORM
        for x in inputs:
            if edge := x._grad_edge:
                more = edge[0].scopes if type(edge[0]) is TapeEntry else _OUTSIDE_ANY_TRANSFORM
                if more is not scopes:
                    scopes = scopes | more if scopes else more
        self.scopes: frozenset[Any] = scopes
        """The transforms whose arguments it depends on, and None for a variable or placeholder."""


def next_serial() -> int:
    """A number that is above those of all entries so far, and below those of later ones."""
    return next(_serials)


def identity(x: Any) -> Any:
    """The function in the recipe of an entry that only marks a place in a history."""
    return x


def is_wanted(source: Any) -> bool:
    """Whether a derivative can still be taken through an entry, a variable or a barrier."""
    scopes = source.scopes if type(source) is TapeEntry else _OUTSIDE_ANY_TRANSFORM
    return any(scope is None or scope.running for scope in scopes)


class TransformScope:
    """One use of `grad` or its kin. It is `running` during the call of its function."""

    def __init__(self) -> None:
        self.serial, self.running = next(_serials), False


def marked(x: Any, scope: TransformScope | None) -> Any:
    """The same value, with a history that starts here and leads on to any that it had."""
    result = x.detach()
    entry = TapeEntry([x], 1, lambda inputs, given, wanted: given, (identity, ()))
    entry.scopes |= {scope}
    result._grad_edge = entry, 0
    return result


@dataclass(frozen=True)
class Barrier:
    """Marks where a history was cut off. A derivative that gets here raises, with the `reason`."""

    reason: str


def _history(roots: Sequence[Any], since: int) -> list[Any]:
    """The entries, variables and barriers behind `roots`, oldest first, back to serial `since`."""
    # A depth-first search like `toposort`, which would cost two calls for each entry.
    seen, ordered = set(), []
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for x in stack[-1][1]:
            if (edge := x._grad_edge) and (source := edge[0]) not in seen:
                seen.add(source)
                if type(source) is TapeEntry and source.serial > since:
                    stack.append((source, iter(source.inputs)))
                    break
                ordered.append(source)
        else:
            ordered.append(stack.pop()[0])
    return ordered[:-1]


def entries_behind(root: Any) -> list[TapeEntry]:
    return entries_since([root], 0)


def entries_since(roots: Sequence[Any], since: int) -> list[TapeEntry]:
    return [x for x in _history(roots, since) if type(x) is TapeEntry and x.serial > since]


def gradients(root: Any, seed: Any, variables: Sequence[Any] | None) -> dict[Any, Any]:
    """The gradient of each of `variables` that `root` depends on; with None, of all such."""
    history = _history([root], 0)
    if variables is None:
        variables = [x for x in history if type(x) is not TapeEntry and type(x) is not Barrier]
    edges = [(variable, 0) for variable in variables]
    totals = _walk(history, [root], [seed], set(edges), 0)
    return {edge[0]: totals[edge] for edge in edges if edge in totals}


def cotangents(
    roots: Sequence[Any], seeds: Sequence[Any], targets: Sequence[GradEdge], since: int = 0
) -> list[Any]:
    """Walks the tape backwards from `roots`, whose cotangents are `seeds`.

    Returns the cotangent at each edge of `targets`, or None. No target may be older than `since`.
    """
    totals = _walk(_history(roots, since), roots, seeds, set(targets), since)
    return [totals.get(edge) for edge in targets]


def _on_the_way(
    history: list[Any], targets: set[GradEdge], since: int
) -> list[tuple[TapeEntry, tuple[bool, ...]]]:
    """The entries that lead to a target, oldest first, each with which of its inputs do."""
    active, entries = {source for source, _ in targets}, []
    for source in history:
        if type(source) is TapeEntry:
            wanted = []
            for x in source.inputs:
                wanted.append(x._grad_edge is not None and x._grad_edge[0] in active)
            if True in wanted:
                active.add(source)
                entries.append((source, tuple(wanted)))
        elif type(source) is Barrier and not since:
            raise StateError(source.reason)
    return entries


def _walk(
    history: list[Any],
    roots: Sequence[Any],
    seeds: Sequence[Any],
    targets: set[GradEdge],
    since: int,
) -> dict[GradEdge, Any]:
    """The cotangents by edge, among them those of all `targets` that have one."""
    entries = _on_the_way(history, targets, since)
    totals: dict[GradEdge, Any] = {}
    _add(totals, roots, seeds)
    for entry, wanted in reversed(entries):
        given, has_cotangent = [], False
        for number in range(entry.outputs):
            edge = entry, number
            g = totals.get(edge) if edge in targets else totals.pop(edge, None)
            given.append(g)
            has_cotangent = has_cotangent or g is not None
        if has_cotangent:
            found = entry.pullback(entry.inputs, given, wanted)
            _add(totals, itertools.compress(entry.inputs, wanted), found)
    return totals


def _add(totals: dict[GradEdge, Any], tensors: Iterable[Any], cotangents: Sequence[Any]) -> None:
    for x, g in zip(tensors, cotangents):
        if edge := x._grad_edge:
            earlier = totals.get(edge)
            totals[edge] = g if earlier is None else earlier + g
