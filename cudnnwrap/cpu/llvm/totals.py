"""The running totals of a reduction, as a scalar or a vector."""

import math

from cudnnwrap.cpu.llvm import arithmetic
from cudnnwrap.cpu.llvm.builder import FunctionBuilder, IRValue, LocalVariable
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.expr.table import REDUCTIONS
from cudnnwrap.ir.kernel import identity


class Total(LocalVariable):
    """A sum, maximum or minimum in each lane. Unused lanes do not change the result's bits."""

    def __init__(
        self, code: FunctionBuilder, reduction: Expr, element_type: str, lanes: int
    ) -> None:
        self._kind = reduction.detail[0]
        self._neutral = code.constant(identity(reduction), element_type, lanes)
        super().__init__(self._neutral)

    def _combined(self, a: IRValue, b: IRValue) -> IRValue:
        return arithmetic.apply(REDUCTIONS[self._kind], [a, b], a.element_type)

    def add(self, value: IRValue) -> None:
        self.set(self._combined(self.get(), value))

    def add_to_lanes(self, value: IRValue, count: int, mask: IRValue | None, first: int) -> None:
        """Adds the value to `count` lanes from `first` on, except those that are masked out."""
        totals, changed = self.get(), range(first, first + count)
        if count == totals.lanes and not mask:
            return self.add(value)
        old = totals.shuffled(changed)
        new = self._combined(old, value)
        if mask:
            new = mask.select(new, old)
        every = range(totals.lanes)
        widened = new.shuffled([n - first if n in changed else 0 for n in every])
        self.set(totals.shuffled([totals.lanes + n if n in changed else n for n in every], widened))

    def across_lanes(self) -> IRValue:
        """Reduces the vector to a scalar: pads it to a power of two, then combines its halves."""
        totals = self.get()
        half = 1 << (totals.lanes - 1).bit_length()
        totals = totals.shuffled(range(half), self._neutral)
        is_extreme = self._kind != "sum" and totals.element_type in ("float", "double")
        # A test for NaN at each step would triple the time that a short row waits for its maximum.
        has_nan = totals.differs(totals).any() if is_extreme else None
        while half := half // 2:
            a, b = (totals.shuffled(range(n, n + half)) for n in (0, half))
            if is_extreme:
                totals = (a > b if self._kind == "max" else a < b).select(a, b)
            else:
                totals = self._combined(a, b)
        return has_nan.select(math.nan, totals.lane(0)) if has_nan else totals.lane(0)
