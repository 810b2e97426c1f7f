"""The tape: each tensor remembers the call that made it, and `backward` walks those calls."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.errors import StateError
from cudnnwrap.base.toposort import toposort

_serials = itertools.count(1)
_FOR_GOOD: frozenset[Any] = frozenset([None])

GradEdge = tuple[Any, int]
"""A call, a variable or a barrier, and the number of the output."""
Pull = Callable[[Sequence[Any], Sequence[Any], tuple[bool, ...]], Sequence[Any]]
"""From a call's inputs, its outputs' cotangents and a mask, to the masked inputs' cotangents."""


class TapeEntry:
    __slots__ = ("inputs", "levels", "outputs", "pull", "recipe", "serial")

    def __init__(self, inputs: Sequence[Any], outputs: int, pull: Pull, recipe: Any = None) -> None:
        self.inputs, self.outputs, self.pull, self.serial = inputs, outputs, pull, next(_serials)
        self.recipe = recipe
        """Its function and options, if it can be done again."""
        self.levels: frozenset[Any] = frozenset() if inputs else _FOR_GOOD
        """The transforms whose arguments it depends on, and None for a variable or placeholder."""
        for x in inputs:
            if x._grad_edge and (levels := _levels(x._grad_edge[0])) is not self.levels:
                self.levels = self.levels | levels if self.levels else levels


def _levels(origin: Any) -> frozenset[Any]:
    return origin.levels if type(origin) is TapeEntry else _FOR_GOOD


def is_wanted(origin: Any) -> bool:
    """Whether a derivative can still be taken through it."""
    return any(level is None or level.running for level in _levels(origin))


class Level:
    """One use of `grad` or its kin. It is `running` during the call of its function."""

    def __init__(self) -> None:
        self.serial, self.running = next(_serials), False

    def watch(self, x: Any) -> Any:
        """The same value, with a history that starts here and leads on to any that it had."""
        watched = x.detach()
        call = TapeEntry(
            [x], 1, lambda inputs, cotangents, wanted: cotangents, (lambda same: same, ())
        )
        call.levels |= {self}
        watched._grad_edge = call, 0
        return watched


@dataclass(frozen=True)
class Barrier:
    """Stands where a tensor's history is gone, so that a derivative is never quietly cut short."""

    reason: str


RELEASED = Barrier(
    "backward() reached a loss whose history was freed when its variables were updated; "
    "compute it again, or use its detach()"
)


class Backward:
    """The `backward()` calls that a set of gradients came from."""

    def __init__(self, applied: bool = False) -> None:
        self.applied = applied
        """Whether a trainer has stepped on some of the gradients."""
        self._losses: list[weakref.ref[Any]] = []

    def remember(self, loss: Any) -> None:
        self._losses = [*(ref for ref in self._losses if ref() is not None), weakref.ref(loss)]

    def release(self) -> None:
        """Free the losses' history, so that keeping a loss does not keep its activations."""
        while self._losses:
            if (loss := self._losses.pop()()) is not None:
                loss._grad_edge = RELEASED, 0


class Gradient:
    """A variable's gradient, and where it came from."""

    __slots__ = ("__weakref__", "has_trainer", "sources", "tensor")

    def __init__(
        self, tensor: Any = None, sources: tuple[Backward, ...] = (), has_trainer: bool = False
    ) -> None:
        self.tensor, self.sources, self.has_trainer = tensor, sources, has_trainer

    @property
    def left_over(self) -> bool:
        """Whether its trainer would step on what was meant for another."""
        return self.has_trainer and any(source.applied for source in self.sources)

    def signature(self) -> object:
        """All that a recording can depend on, other than the values."""
        return None if self.tensor is None else (self.tensor._descriptor, self.left_over)


def _history(roots: Sequence[Any], since: int) -> list[Any]:
    """The origins behind `roots`, each after its own, back to serial number `since`."""

    def sources(origin: Any) -> list[Any]:
        recent = type(origin) is TapeEntry and origin.serial > since
        return [x._grad_edge[0] for x in origin.inputs if x._grad_edge] if recent else []

    return toposort([root._grad_edge[0] for root in roots if root._grad_edge], sources)


def entries_behind(root: Any) -> list[TapeEntry]:
    return [origin for origin in _history([root], 0) if type(origin) is TapeEntry]


def variables_behind(root: Any) -> list[Any]:
    return [
        origin for origin in _history([root], 0) if not isinstance(origin, (TapeEntry, Barrier))
    ]


def cotangents(
    roots: Sequence[Any], seeds: Sequence[Any], targets: Sequence[Any], since: int = 0
) -> list[Any]:
    """The cotangent at each target Origin, or None. No target is older than `since`, if given."""
    origins, kept = _history(roots, since), {(id(origin), number) for origin, number in targets}
    leading = {key for key, _ in kept}  # the ids of the origins that lead to a target
    for origin in origins:
        if isinstance(origin, Barrier) and not since:
            raise StateError(origin.reason)
        if type(origin) is TapeEntry and any(
            x._grad_edge and id(x._grad_edge[0]) in leading for x in origin.inputs
        ):
            leading.add(id(origin))

    totals: dict[tuple[int, int], Any] = {}

    def add(origin: GradEdge, g: Any) -> None:
        key = id(origin[0]), origin[1]
        totals[key] = totals[key] + g if key in totals else g

    for root, seed in zip(roots, seeds):
        if root._grad_edge:
            add(root._grad_edge, seed)
    for call in (x for x in reversed(origins) if type(x) is TapeEntry and id(x) in leading):
        keys = [(id(call), number) for number in range(call.outputs)]
        given = [totals.get(key) if key in kept else totals.pop(key, None) for key in keys]
        wanted = tuple([bool(x._grad_edge) and id(x._grad_edge[0]) in leading for x in call.inputs])
        if any(wanted) and any(g is not None for g in given):
            inputs = itertools.compress(call.inputs, wanted)
            for x, g in zip(inputs, call.pull(call.inputs, given, wanted)):
                add(x._grad_edge, g)
    return [totals.get((id(origin), number)) for origin, number in targets]


def accumulate(gradients: dict[Any, Any]) -> tuple[Backward, ...]:
    """Add to the variables' gradients. Returns the record that they all now share."""
    slots = [variable.gradient for variable in gradients]
    if any(slot.left_over for slot in slots):
        raise StateError(
            "backward() would add to gradients that are left over from a loss on which another "
            "trainer has already stepped; call zero_grad() on their trainer first, or give the "
            "earlier backward() its inputs="
        )
    sources = tuple(dict.fromkeys(s for slot in slots for s in slot.sources)) or (Backward(),)
    totals = [g if s.tensor is None else s.tensor + g for s, g in zip(slots, gradients.values())]
    for slot, total in zip(slots, totals):
        slot.tensor, slot.sources = total, sources
    return sources
