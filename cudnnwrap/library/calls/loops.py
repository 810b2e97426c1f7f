"""The means to write a call as kernels, which every backend can run."""

from collections.abc import Iterable, Mapping

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.ir.expr import scalar
from cudnnwrap.ir.expr.operand import widened
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.kernel import Kernel, LoopNest, Store

Index = tuple[Expr, ...]


class KernelBuilder:
    """Collects the loops of one call, in order. Each becomes a kernel on all of its operands."""

    def __init__(
        self, operands: Mapping[str, TensorDescriptor], outputs: int, alpha: float, beta: float
    ) -> None:
        self.layouts, self.alpha, self.beta = dict(operands), alpha, beta
        self._inputs = len(operands) - outputs
        self._loops: list[LoopBuilder] = []

    def over(self, layout: TensorDescriptor) -> "LoopBuilder":
        """Start a loop over the elements of `layout`."""
        self._loops.append(LoopBuilder(self, layout))
        return self._loops[-1]

    def temporary(self, name: str, layout: TensorDescriptor) -> None:
        """Add an operand in the workspace, through which one loop passes values to a later one."""
        self.layouts[name] = layout

    def kernels(self) -> list[Kernel]:
        operands = tuple(self.layouts.values())
        outputs = len(operands) - self._inputs
        return [Kernel(x.nest.shape, operands, outputs, tuple(x.stores)) for x in self._loops]


class LoopBuilder:
    """One loop. It addresses operands by name, at its own `index` unless another is given."""

    def __init__(self, loops: KernelBuilder, layout: TensorDescriptor) -> None:
        self._loops, self.nest = loops, LoopNest(layout.shape, [layout])
        self.index: Index = self.nest.index(layout.shape) or ()
        self.stores: list[Store] = []

    def axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        """The loop's own numbers for axes of its layout, to reduce over."""
        return tuple(self.index[axis].detail for axis in axes if self.index[axis].op == "axis")

    def _element(self, name: str, index: Index | None) -> tuple[int, TensorDescriptor, Index, int]:
        """The arguments by which `scalar.load` and `scalar.locate` find an operand's element."""
        layouts = self._loops.layouts
        at = self.index if index is None else index
        return list(layouts).index(name), layouts[name], at, len(self.nest.shape)

    def load(self, name: str, index: Index | None = None) -> Expr:
        """Read an element. Half-precision values come as float32."""
        return widened(scalar.load(*self._element(name, index)))

    def store(self, name: str, value: Expr, index: Index | None = None) -> None:
        """Write an element, rounded to the operand's type."""
        access, _ = scalar.locate(*self._element(name, index))
        reduced = access.axes != scalar.axis_mask(range(len(self.nest.shape)))
        self.stores.append(Store(access, value.astype(self._loops.layouts[name].dtype), reduced))

    def result(self, name: str, value: Expr, index: Index | None = None) -> None:
        """Store `alpha * value + beta * output`."""
        alpha, beta = self._loops.alpha, self._loops.beta
        value = value if alpha == 1 else value * alpha
        if beta:
            value = value + (self.load(name, index) if beta == 1 else self.load(name, index) * beta)
        self.store(name, value, index)
