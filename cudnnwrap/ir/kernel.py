"""A kernel: one loop with strided loads, gathers, reductions and stores. Backends render it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cudnnwrap.base.descriptors import Shape, TensorDescriptor, dense, preferred_order, squeezed
from cudnnwrap.base.enums import DataType
from cudnnwrap.ir.expr import recurrences, scalar
from cudnnwrap.ir.expr.scalar import ZERO, Access, Expr, axis_mask, make, substitute, walk


class LoopNest:
    """The loop nest over a shape, ordered so that it follows the layouts through memory.

    An axis of one element gets no loop.
    """

    def __init__(self, shape: Shape, layouts: Iterable[TensorDescriptor]) -> None:
        order = [axis for axis in preferred_order(layouts) or range(len(shape)) if shape[axis] != 1]
        self.shape = tuple(shape[axis] for axis in order)
        self._axes = [order.index(axis) for axis in sorted(order)]

    def index(self, shape: Shape, without: int = 0) -> tuple[Expr, ...] | None:
        """The index into `shape` at each point of the loops not in `without`; None on a misfit."""
        axes = [axis for axis in self._axes if not without >> axis & 1]
        if squeezed(shape) != tuple(self.shape[axis] for axis in axes):
            return None
        wide = iter(axes)
        return tuple(ZERO if n == 1 else scalar.axis(next(wide), n) for n in shape)


class Store(NamedTuple):
    """Writes `value` to an operand."""

    access: Access
    value: Expr
    reduced: bool = False
    """Done once for each reduction, rather than at each point of the loop."""


@dataclass(frozen=True)
class Kernel:
    """At each point, all loads come before all stores, so an output may also be an input."""

    shape: Shape
    """The loop's extents, from the outermost axis to the innermost."""
    operands: tuple[TensorDescriptor, ...]
    outputs: int
    """How many of the operands, counted from the end, are written."""
    stores: tuple[Store, ...]
    fault_flag: int | None = None
    """The slot of a fault flag; while that is set, the kernel does nothing."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """A template's kernels that have no symbols are looked up again for every size."""
        return hash((self.shape, self.operands, self.stores))

    @functools.cached_property
    def expressions(self) -> list[Expr]:
        return walk(store.value for store in self.stores)

    @functools.cached_property
    def reductions(self) -> list[Expr]:
        return [expr for expr in self.expressions if expr.op == "reduce"]

    @functools.cached_property
    def reduced(self) -> int:
        """The reduced axes, which all reductions of a kernel share."""
        return int(self.reductions[0].detail[1]) if self.reductions else 0

    @functools.cached_property
    def staged(self) -> bool:
        """Whether the loop needs a reduction's result, so that it cannot be run in chunks."""
        nested = any(reduction.stage > 1 for reduction in self.reductions)
        return nested or any(store.value.stage and not store.reduced for store in self.stores)

    @functools.cached_property
    def accesses(self) -> list[Access]:
        loads = [expr.detail for expr in self.expressions if expr.op == "load"]
        return loads + [store.access for store in self.stores]

    @functools.cached_property
    def merged(self) -> Mapping[int, int]:
        """Extents by axis, after merging each axis into the next where all accesses allow it."""
        indexed = {expr.detail for expr in self.expressions if expr.op == "axis"}
        extents = dict(enumerate(self.shape))
        for outer, inner in itertools.pairwise(range(len(self.shape))):
            same_role = self.reduced >> outer & 1 == self.reduced >> inner & 1
            continues = all(
                a.strides[outer] == a.strides[inner] * self.shape[inner] for a in self.accesses
            )
            if same_role and continues and not indexed & {outer, inner}:
                extents[inner] *= extents.pop(outer)
        return extents

    @functools.cached_property
    def passes(self) -> list[tuple[list[Expr], list[Store]]]:
        """The passes over the reduced axes: the reductions and the stores of each.

        One is enough unless the kernel is staged. Then the stores come in a last pass, since
        they may overwrite an input.
        """
        inside = [store for store in self.stores if self.reduced and not store.reduced]
        stages = sorted({reduction.stage for reduction in self.reductions})
        reductions = [[x for x in self.reductions if x.stage == stage] for stage in stages]
        if not self.staged:
            return [(each, inside) for each in reductions]
        passes: list[tuple[list[Expr], list[Store]]] = [(each, []) for each in reductions]
        if inside:
            passes.append(([], inside))
        return passes

    @property
    def all_axes(self) -> int:
        """All loop axes, as a bit mask."""
        return axis_mask(range(len(self.shape)))

    def count(self, axes: int) -> int:
        """The number of points that `axes` span."""
        return math.prod(extent for axis, extent in enumerate(self.shape) if axes >> axis & 1)

    def in_chunks(self, chunks: Shape) -> tuple["Kernel", "Kernel"]:
        """Two kernels, for reductions that are cut into `chunks[axis]` along each reduced axis.

        Both take further operands, for the partial results. The first stores these with the
        chunk's number as its position along the reduced axes. The second finishes the work.
        """
        shape = tuple(
            chunks[axis] if self.reduced >> axis & 1 else extent
            for axis, extent in enumerate(self.shape)
        )
        parts = {reduction: recurrences.parts(reduction) for reduction in self.reductions}
        stored = list(dict.fromkeys(part for each in parts.values() for part in each))
        partials = tuple(dense(shape, part.dtype) for part in stored)
        early = [store for store in self.stores if not store.reduced]
        late = [store for store in self.stores if store.reduced]
        loads = {}
        for slot, part in enumerate(stored, len(self.operands)):
            access = Access(slot, partials[0].strides)
            early.append(Store(access, part, reduced=True))
            loads[part] = make("load", part.dtype, (), access)
        finished = {
            x: recurrences.from_parts(x, [loads[part] for part in each])
            for x, each in parts.items()
        }
        values = substitute([store.value for store in late], finished)
        first = dataclasses.replace(
            self,
            operands=self.operands + partials,
            outputs=self.outputs + len(partials),
            stores=tuple(early),
        )
        stores = tuple(store._replace(value=value) for store, value in zip(late, values))
        return first, dataclasses.replace(first, shape=shape, stores=stores)


def identity(reduction: Expr) -> float:
    """What a "sum", "max" or "min" starts from."""
    dtype = reduction.dtype
    if dtype.is_inexact:
        least, most = -math.inf, math.inf
    elif dtype is DataType.BOOL:
        least, most = 0, 1
    else:
        limits = np.iinfo(dtype.dtype)
        least, most = limits.min, limits.max
    return {"sum": 0, "max": least, "min": most}[reduction.detail[0]]
