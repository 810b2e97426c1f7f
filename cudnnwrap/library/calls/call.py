"""A checked call, and the means to write it as loops, for a backend whose library lacks it."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.descriptors import TensorDescriptor, channels_last, shared_float_type
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.ir.expr import scalar
from cudnnwrap.ir.expr.operand import widened
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.kernel import Kernel, Nest, Store

Index = tuple[Expr, ...]


@dataclass(frozen=True)
class CallSpec:
    name: str
    operands: tuple[tuple[str, TensorDescriptor], ...]
    settings: Any
    define: Callable[["KernelBuilder", Any], None]
    """Writes the loops, from the settings."""
    outputs: int = 1
    beta: float | None = 0.0
    """Its default, or None for a call that cannot be scaled."""
    fixed_beta: bool = False
    in_place: bool = False

    @classmethod
    def of(
        cls,
        name: str,
        define: Callable[["KernelBuilder", Any], None],
        settings: Hashable,
        operands: dict[str, TensorDescriptor],
        **options: Any,
    ) -> "CallSpec":
        return cls(name, tuple(operands.items()), settings, define, **options)

    def __getitem__(self, name: str) -> TensorDescriptor:
        return dict(self.operands)[name]


def require_images(call: str, x: TensorDescriptor, least: int = 2) -> TensorDescriptor:
    """Floats of shape (N, C, ...) that lie as NCHW or NHWC."""
    shared_float_type(call, x=x)
    if not least <= x.ndim <= 5:
        raise ShapeError(f"{call} takes {least} to 5 dimensions (N, C, ...); got shape {x.shape}")
    if x.format is None and not x.lies_in(channels_last(x.ndim)):
        raise ArgumentError(f"{call}: x must lie as NCHW or NHWC; got {x}")
    return x


class KernelBuilder:
    """The loops of one call, in order. All of them take all of its operands."""

    def __init__(self, call: CallSpec, alpha: float, beta: float) -> None:
        self.layouts, self.alpha, self.beta = dict(call.operands), alpha, beta
        self._inputs = len(call.operands) - call.outputs
        self._loops: list[LoopBuilder] = []

    def over(self, layout: TensorDescriptor) -> "LoopBuilder":
        """A new loop over the elements of `layout`."""
        self._loops.append(LoopBuilder(self, layout))
        return self._loops[-1]

    def temporary(self, name: str, layout: TensorDescriptor) -> None:
        self.layouts[name] = layout

    def kernels(self) -> list[Kernel]:
        operands = tuple(self.layouts.values())
        outputs = len(operands) - self._inputs
        return [Kernel(x.nest.shape, operands, outputs, tuple(x.stores)) for x in self._loops]


class LoopBuilder:
    """Operands are addressed by name, at `index` unless another is given."""

    def __init__(self, loops: KernelBuilder, layout: TensorDescriptor) -> None:
        self._loops, self.nest = loops, Nest(layout.shape, [layout])
        self.index: Index = self.nest.index(layout.shape) or ()
        self.stores: list[Store] = []

    def axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        """The loop's own numbers for axes of its layout, to reduce over."""
        return tuple(self.index[axis].detail for axis in axes if self.index[axis].op == "axis")

    def _place(self, name: str, index: Index | None) -> tuple[int, TensorDescriptor, Index, int]:
        layouts = self._loops.layouts
        at = self.index if index is None else index
        return list(layouts).index(name), layouts[name], at, len(self.nest.shape)

    def load(self, name: str, index: Index | None = None) -> Expr:
        """Half-precision values come as float32."""
        return widened(scalar.load(*self._place(name, index)))

    def store(self, name: str, value: Expr, index: Index | None = None) -> None:
        access, _ = scalar.locate(*self._place(name, index))
        reduced = access.axes != scalar.bits(range(len(self.nest.shape)))
        self.stores.append(Store(access, value.astype(self._loops.layouts[name].dtype), reduced))

    def result(self, name: str, value: Expr, index: Index | None = None) -> None:
        """Like `store`, scaled by alpha and beta."""
        alpha, beta = self._loops.alpha, self._loops.beta
        value = value if alpha == 1 else value * alpha
        if beta:
            value = value + (self.load(name, index) if beta == 1 else self.load(name, index) * beta)
        self.store(name, value, index)
