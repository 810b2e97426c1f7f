"""Local response normalisation across channels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.arguments import integer, number
from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.ir.expr.operand import where
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.calls.call import CallSpec, Index, KernelBuilder, LoopBuilder, require_images


@dataclass(frozen=True)
class LRNDescriptor:
    """y = x / (k + alpha / size * the sum of x ** 2 over `size` channels) ** beta.

    An even window reaches one channel further ahead than behind. The limits are cuDNN's.
    """

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 2.0

    def __post_init__(self) -> None:
        vars(self).update(
            size=integer(self.size, "size", least=1, below=17),
            alpha=number(self.alpha, "alpha", 0, 1e30),
            beta=number(self.beta, "beta", 0.01, 1e30),
            k=number(self.k, "k", 1e-5, 1e30),
        )


def _call(
    name: str, define: Any, settings: LRNDescriptor, x: TensorDescriptor, roles: str
) -> CallSpec:
    if not isinstance(settings, LRNDescriptor):
        raise ArgumentTypeError(f"{name} takes an LRNDescriptor first; got {settings!r}")
    return CallSpec.of(
        name, define, settings, dict.fromkeys(roles.split(), require_images(name, x))
    )


def forward(settings: LRNDescriptor, x: TensorDescriptor) -> CallSpec:
    return _call("lrn_forward", _forward, settings, x, "x y")


def backward(settings: LRNDescriptor, x: TensorDescriptor) -> CallSpec:
    return _call("lrn_backward", _backward, settings, x, "x y dy dx")


def _across(loop: LoopBuilder, channels: int, offsets: range, term: Callable[[Index], Expr]) -> Any:
    sample, channel, *rest = loop.index
    total = term(loop.index)
    for offset in filter(None, offsets):
        inside = (channel + offset >= 0) & (channel + offset < channels)
        total = total + where(inside, term((sample, where(inside, channel + offset, 0), *rest)), 0)
    return total


def _base(loop: LoopBuilder, x: TensorDescriptor, settings: LRNDescriptor) -> Any:
    window = range(-((settings.size - 1) // 2), settings.size // 2 + 1)
    squares = _across(loop, x.shape[1], window, lambda index: loop.load("x", index) ** 2)
    return squares * (settings.alpha / settings.size) + settings.k


def _forward(loops: KernelBuilder, settings: LRNDescriptor) -> None:
    loop = loops.over(x := loops.layouts["x"])
    loop.result("y", loop.load("x") * _base(loop, x, settings) ** -settings.beta)


def _backward(loops: KernelBuilder, settings: LRNDescriptor) -> None:
    loop = loops.over(x := loops.layouts["x"])
    base = _base(loop, x, settings)
    direct = loop.load("dy") * base**-settings.beta
    for name, value in (("direct", direct), ("shared", direct * loop.load("x") / base)):
        loops.temporary(name, dense(x.shape, x.dtype.widened, x.order))
        loop.store(name, value)
    loop = loops.over(x)
    mirrored = range(-(settings.size // 2), (settings.size - 1) // 2 + 1)
    shared = _across(loop, x.shape[1], mirrored, lambda index: loop.load("shared", index))
    factor = 2 * settings.alpha * settings.beta / settings.size
    loop.result("dx", loop.load("direct") - loop.load("x") * shared * factor)
