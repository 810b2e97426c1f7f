"""Where `backward()` adds up a variable's gradient, and which calls of it that came from.

The record lets a trainer's step free the losses' histories. It also catches a gradient that one
loss left on the variables of another trainer, as a GAN's generator does on its discriminator.
"""

import weakref
from typing import Any

from cudnnwrap.base.errors import StateError
from cudnnwrap.tensor.autograd.tape import Barrier

RELEASED = Barrier(
    "backward() reached a loss whose history was freed when its variables were updated; "
    "compute it again, or use its detach()"
)


class BackwardRecord:
    """The `backward()` calls that a set of gradients came from."""

    def __init__(self, applied: bool = False) -> None:
        self.applied = applied
        """Whether a trainer has stepped on some of the gradients."""
        self._losses: list[weakref.ref[Any]] = []

    def remember(self, loss: Any) -> None:
        alive = [ref for ref in self._losses if ref() is not None]
        self._losses = [*alive, weakref.ref(loss)]

    def release(self) -> None:
        """Frees the losses' history, so that keeping a loss does not keep its activations."""
        while self._losses:
            if (loss := self._losses.pop()()) is not None:
                loss._grad_edge = RELEASED, 0


class GradientSlot:
    """A variable's gradient, which may be None, and where it came from."""

    __slots__ = ("__weakref__", "has_trainer", "sources", "tensor")

    def __init__(
        self,
        tensor: Any = None,
        sources: tuple[BackwardRecord, ...] = (),
        has_trainer: bool = False,
    ) -> None:
        self.tensor, self.sources, self.has_trainer = tensor, sources, has_trainer

    @property
    def left_over(self) -> bool:
        """Whether its trainer would step on what was meant for another."""
        return self.has_trainer and any(source.applied for source in self.sources)

    def signature(self) -> object:
        """All that a trace can depend on, other than the values."""
        return None if self.tensor is None else (self.tensor._descriptor, self.left_over)


def accumulate(gradients: dict[Any, Any]) -> tuple[BackwardRecord, ...]:
    """Adds to each variable's gradient. Returns the records that they all now share."""
    totals: list[tuple[GradientSlot, Any]] = []
    earlier: dict[BackwardRecord, None] = {}
    for variable, g in gradients.items():
        slot = variable.gradient
        if slot.sources:
            if slot.left_over:
                raise StateError(
                    "backward() would add to gradients that are left over from a loss on which "
                    "another trainer has already stepped; call zero_grad() on their trainer first, "
                    "or give the earlier backward() its inputs="
                )
            earlier.update(dict.fromkeys(slot.sources))
        totals.append((slot, g if slot.tensor is None else slot.tensor + g))
    sources = tuple(earlier) or (BackwardRecord(),)
    for slot, total in totals:
        slot.tensor, slot.sources = total, sources
    return sources
