"""Dropout. The forward call leaves a mask, whose form is the backend's own, for the backward."""

from collections.abc import Iterable
from dataclasses import dataclass

from cudnnwrap.base.arguments import integer, number
from cudnnwrap.base.descriptors import Shape, TensorDescriptor, dense, require_dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.ir.expr.scalar import ZERO, Expr, constant
from cudnnwrap.ir.formulas import random as formulas
from cudnnwrap.library.calls.call import CallWithLoops, Operands, require_settings
from cudnnwrap.library.calls.loops import KernelBuilder, LoopBuilder

RANDOM_STATE = dense((2,), DataType.INT64)
"""The seed and the number of the draw, on the device, so that a replayed graph draws afresh."""


def load_random_state(loop: LoopBuilder, name: str) -> tuple[Expr, Expr]:
    """The seed and the number of the draw, from an operand that is a `RANDOM_STATE`."""
    return loop.load(name, (ZERO,)), loop.load(name, (constant(1, DataType.INT32),))


def draw_mask(loop: LoopBuilder, state: str, shape: Shape, order: Iterable[int], p: float) -> Expr:
    """Whether the loop's element is kept. The elements are numbered in this order of the axes."""
    position = constant(0, DataType.INT64)
    for axis in order:
        position = position * shape[axis] + loop.index[axis]
    kept: Expr = formulas.dropout_mask(*load_random_state(loop, state), position, p)
    return kept


def count_draw(loop: LoopBuilder) -> None:
    """In a loop over the operand "state". Adding the index leaves the seed as it is."""
    loop.store("state", loop.load("state") + loop.index[0])


@dataclass(frozen=True)
class DropoutDescriptor:
    """The settings of dropout, which zeroes values at random and divides the rest by `1 - p`.

    Args:
        p: the probability of zeroing a value, from 0 to 1.
        seed: gives the calls a generator of their own, from 0 to below 2**63. By default they use
            the handle's, and so take turns with all other dropout, even on other streams.
    """

    p: float = 0.5
    seed: int | None = None

    def __post_init__(self) -> None:
        vars(self)["p"] = number(self.p, "p", 0, 1)
        if self.seed is not None:
            vars(self)["seed"] = integer(self.seed, "seed", least=0, below=1 << 63)


@dataclass(frozen=True)
class DropoutCall(CallWithLoops):
    settings: DropoutDescriptor
    x: TensorDescriptor

    default_beta = None

    def __post_init__(self) -> None:
        require_settings(self.name, self.settings, DropoutDescriptor)
        require_dense(self.name, x=self.x)

    @property
    def mask(self) -> TensorDescriptor:
        """The mask of the generated loops. A library may put its own in the operation's place."""
        return dense(self.x.shape, DataType.BOOL, self.x.order)


class DropoutForward(DropoutCall):
    name = "dropout_forward"
    in_place = ("x",)
    outputs = 2

    @property
    def operands(self) -> Operands:
        return {"x": self.x, "y": self.x, "mask": self.mask}

    def define(self, loops: KernelBuilder) -> None:
        loops.temporary("state", RANDOM_STATE)  # the handle gives the buffer for this one
        x, p = self.x, self.settings.p
        loop = loops.over(x)
        kept = draw_mask(loop, "state", x.shape, x.order, p)
        loop.store("y", formulas.masked(loop.load("x"), kept, p))
        loop.store("mask", kept)

        count_draw(loops.over(RANDOM_STATE))


class DropoutBackward(DropoutCall):
    name = "dropout_backward"
    in_place = ("dy",)

    @property
    def operands(self) -> Operands:
        return {"dy": self.x, "mask": self.mask, "dx": self.x}

    def define(self, loops: KernelBuilder) -> None:
        loop = loops.over(self.x)
        loop.store("dx", formulas.masked(loop.load("dy"), loop.load("mask"), self.settings.p))
