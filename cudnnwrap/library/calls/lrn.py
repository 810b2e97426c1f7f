"""Local response normalisation across channels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.arguments import integer, number
from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.ir.expr.operand import where
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.calls.call import (
    LARGEST_SETTING,
    CallWithLoops,
    Operands,
    require_images,
    require_settings,
)
from cudnnwrap.library.calls.loops import Index, KernelBuilder, LoopBuilder


@dataclass(frozen=True)
class LRNDescriptor:
    """The settings of `y = x / (k + alpha / size * sum(x ** 2 over size channels)) ** beta`.

    The limits of the arguments are cuDNN's.

    Args:
        size: the channels in the window, from 1 to 16. An even window extends one channel
            further towards the higher channels than towards the lower.
        alpha: the factor of the mean square.
        beta: the exponent, at least 0.01.
        k: the constant, at least 1e-5.
    """

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 2.0

    def __post_init__(self) -> None:
        vars(self).update(
            size=integer(self.size, "size", least=1, below=17),
            alpha=number(self.alpha, "alpha", 0, LARGEST_SETTING),
            beta=number(self.beta, "beta", 0.01, LARGEST_SETTING),
            k=number(self.k, "k", 1e-5, LARGEST_SETTING),
        )


@dataclass(frozen=True)
class LRNCall(CallWithLoops):
    settings: LRNDescriptor
    x: TensorDescriptor

    def __post_init__(self) -> None:
        require_settings(self.name, self.settings, LRNDescriptor, article="an")
        require_images(self.name, self.x)

    def _window_sum(self, loop: LoopBuilder, offsets: range, term: Callable[[Index], Expr]) -> Any:
        """Sum `term` over the channels that exist at these offsets from the loop's own."""
        sample, channel, *rest = loop.index
        total = term(loop.index)
        for offset in filter(None, offsets):
            inside = (channel + offset >= 0) & (channel + offset < self.x.shape[1])
            neighbour = term((sample, where(inside, channel + offset, 0), *rest))
            total = total + where(inside, neighbour, 0)
        return total

    def _base(self, loop: LoopBuilder) -> Any:
        """What is raised to the power beta."""
        size = self.settings.size
        window = range(-((size - 1) // 2), size // 2 + 1)
        squares = self._window_sum(loop, window, lambda index: loop.load("x", index) ** 2)
        return squares * (self.settings.alpha / size) + self.settings.k


class LRNForward(LRNCall):
    name = "lrn_forward"

    @property
    def operands(self) -> Operands:
        return {"x": self.x, "y": self.x}

    def define(self, loops: KernelBuilder) -> None:
        loop = loops.over(self.x)
        loop.result("y", loop.load("x") * self._base(loop) ** -self.settings.beta)


class LRNBackward(LRNCall):
    name = "lrn_backward"

    @property
    def operands(self) -> Operands:
        return dict.fromkeys(("x", "y", "dy", "dx"), self.x)

    def define(self, loops: KernelBuilder) -> None:
        # An element affects its own output directly, and its neighbours' through their bases.
        x, settings = self.x, self.settings
        loop = loops.over(x)
        base = self._base(loop)
        direct = loop.load("dy") * base**-settings.beta
        for name, value in (("direct", direct), ("shared", direct * loop.load("x") / base)):
            loops.temporary(name, dense(x.shape, x.dtype.widened, x.order))
            loop.store(name, value)

        loop = loops.over(x)
        mirrored = range(-(settings.size // 2), (settings.size - 1) // 2 + 1)
        shared = self._window_sum(loop, mirrored, lambda index: loop.load("shared", index))
        factor = 2 * settings.alpha * settings.beta / settings.size
        loop.result("dx", loop.load("direct") - loop.load("x") * shared * factor)
