"""The tape: each tensor remembers the call that made it, and `backward` walks those calls."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cudnnwrap.core.errors import StateError
from cudnnwrap.core.expr.scalar import in_order


@dataclass(eq=False, slots=True)
class Call:
    inputs: Sequence[Any]
    outputs: int
    pull: Callable[[Sequence[Any], Sequence[Any], tuple[bool, ...]], Sequence[Any]]
    """From the inputs, the outputs' cotangents and a mask, to the masked inputs' cotangents."""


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
                loss.origin = RELEASED, 0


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
        return None if self.tensor is None else (self.tensor.descriptor, self.left_over)


def cotangents_of_leaves(root: Any, cotangent: Any, only: set[int] | None) -> dict[Any, Any]:
    """The cotangent of each variable behind `root`, or of those whose ids are in `only`."""

    def sources(origin: Any) -> list[Any]:
        return [x.origin[0] for x in origin.inputs if x.origin] if isinstance(origin, Call) else []

    origins = in_order([root.origin[0]], sources)
    relevant: set[int] = set()
    for origin in origins:
        if isinstance(origin, Barrier):
            raise StateError(origin.reason)
        leaf = not isinstance(origin, Call) and (only is None or id(origin) in only)
        if leaf or any(id(source) in relevant for source in sources(origin)):
            relevant.add(id(origin))

    totals = {(id(root.origin[0]), root.origin[1]): cotangent}
    leaves = {}
    for origin in reversed([origin for origin in origins if id(origin) in relevant]):
        if not isinstance(origin, Call):
            leaves[origin] = totals.pop((id(origin), 0))
            continue
        cotangents = [totals.pop((id(origin), output), None) for output in range(origin.outputs)]
        wanted = tuple(bool(x.origin) and id(x.origin[0]) in relevant for x in origin.inputs)
        keys = [(id(x.origin[0]), x.origin[1]) for x, want in zip(origin.inputs, wanted) if want]
        for key, g in zip(keys, origin.pull(origin.inputs, cotangents, wanted)):
            totals[key] = totals[key] + g if key in totals else g
    return leaves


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
