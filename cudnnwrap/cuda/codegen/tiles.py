"""Kernels whose operands lie in memory in different orders, as in a transpose.

A block takes one tile of the loop, which is a box that is long along the fastest axes of every
operand. An operand whose order is not the loop's passes through shared memory, so that the threads
can walk through its part of the tile in its own order.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.hardware import THREADS
from cudnnwrap.cuda.codegen.numbers import power_of_two
from cudnnwrap.cuda.codegen.traits import is_exact
from cudnnwrap.cuda.codegen.values import Values
from cudnnwrap.cuda.codegen.vectors import full_width
from cudnnwrap.ir.expr.scalar import Access, Expr, walk
from cudnnwrap.ir.kernel import Kernel, Store

_FEWEST_POINTS = 1 << 15
"""A smaller kernel waits for its launch, and not for memory."""
_MOST_POINTS, _MOST_SHARED_BYTES = 4096, 16 << 10
"""Of a tile, before its rows are padded. Eight blocks then fit on a multiprocessor."""
_RUN_BYTES = 64
"""An operand that the loop walks through in runs this long needs no help."""
_LONG_RUN = 64
"""The number of neighbours in each operand that a tile aims for."""
_SHORTEST_PADDED = 8
"""Padding a shorter row would take too much of the shared memory."""
_MOST_EXPRESSIONS = 1024
"""Limits the copies of a long formula, and with them the time to compile."""

Order = tuple[int, ...]
"""Merged axes, the fastest in memory first."""


@dataclass(frozen=True)
class Tiles:
    """The launch of a kernel without reductions, whose sizes are constants."""

    extents: Mapping[int, int]
    """Of the loop, by merged axis."""
    box: Mapping[int, int]
    """Of a tile."""
    loads: Mapping[Expr, Order]
    stores: Mapping[Store, Order]
    """Both are those that pass through shared memory."""
    occupancy: int = 1
    """As in `Geometry`."""

    @classmethod
    def of(cls, kernel: Kernel) -> "Tiles | None":
        """None if the kernel gains nothing from tiles."""
        extents = kernel.merged
        if kernel.reduced or len(extents) < 2 or not is_exact(kernel):
            return None
        if math.prod(extents.values()) < _FEWEST_POINTS:
            return None
        all_loads = [x for x in kernel.expressions if x.op == "load"]
        loads = {x: o for x in all_loads if (o := _other_order(kernel, x.detail, x.args))}
        stores = {x: o for x in kernel.stores if (o := _other_order(kernel, x.access, ()))}
        if not loads and not stores:
            return None
        itemsizes = [x.dtype.itemsize for x in (*loads, *(store.value for store in stores))]
        most = min(_MOST_POINTS, _MOST_SHARED_BYTES // sum(itemsizes))
        orders = dict.fromkeys([tuple(extents)[::-1], *loads.values(), *stores.values()])
        box = _box(extents, list(orders), most)
        return cls(extents, box, loads, stores) if math.prod(box.values()) >= THREADS else None

    @property
    def counts(self) -> list[tuple[int, int]]:
        """The number of tiles along each axis."""
        return [(axis, -(-n // self.box[axis])) for axis, n in self.extents.items()]

    @property
    def grid(self) -> tuple[int, int, int]:
        return math.prod(count for _, count in self.counts), 1, 1

    @property
    def pitches(self) -> tuple[dict[int, int], int]:
        """The strides of a tile in shared memory, and its length. Odd ones use all banks."""
        strides, length = {}, 1
        for axis in reversed(list(self.extents)):
            strides[axis] = length
            length *= self.box[axis]
            if length >= _SHORTEST_PADDED:
                length |= 1
        return strides, length

    @property
    def shared_bytes(self) -> int:
        return sum(self.array_bytes(x.dtype) for x in self.staged)

    @property
    def staged(self) -> list[Expr]:
        """The values that have an array in shared memory."""
        return list(dict.fromkeys([*self.loads, *(store.value for store in self.stores)]))

    def array_bytes(self, dtype: DataType) -> int:
        return -(-self.pitches[1] * dtype.itemsize // 16) * 16


def _other_order(kernel: Kernel, access: Access, computed: Sequence[Expr]) -> Order | None:
    """An access's order in memory, if the loop's order would waste much of each sector."""
    extents = kernel.merged
    strides = {axis: abs(access.strides[axis]) for axis in extents if access.strides[axis]}
    for index, stride in zip(computed, access.gathered):
        axes = [axis for axis in extents if index.axes >> axis & 1]
        if len(axes) > 1:  # as in windows, which overlap and so are found in the cache
            return None
        if any(x.op == "load" for x in walk([index])):
            strides |= dict.fromkeys(axes, kernel.operands[access.slot].nbytes)
        else:  # as in padding, where the index follows its axis
            strides |= {axis: abs(stride) for axis in axes}
    own = sorted(strides, key=lambda axis: (strides[axis], -axis))
    run = kernel.operands[access.slot].dtype.itemsize
    for ours, loops in zip(own, sorted(own, reverse=True)):
        if ours != loops:
            is_near = strides[ours] * kernel.operands[access.slot].dtype.itemsize <= max(run, 16)
            is_broadcast = len(kernel.shape) - 1 not in strides
            rest = (axis for axis in reversed(list(extents)) if axis not in strides)
            return (*own, *rest) if run < _RUN_BYTES and is_near and not is_broadcast else None
        run *= extents[ours]
    return None


def _box(extents: Mapping[int, int], orders: list[Order], most: int) -> dict[int, int]:
    """Grows a tile up to `most` points, always along the order whose run is the shortest."""
    box = dict.fromkeys(extents, 1)

    def run(order: Order) -> tuple[int, int | None]:
        """How many neighbours the tile holds in this order, and the axis that would add more."""
        length = 1
        for axis in order:
            length *= box[axis]
            if box[axis] < extents[axis]:
                return length, axis
        return length, None

    while True:
        for _, axis in sorted(map(run, orders), key=lambda each: each[0]):
            if axis is None:
                continue
            # An axis that is a little longer than a power of two would leave half a tile empty.
            whole = extents[axis] < 3 * box[axis] or extents[axis] <= _LONG_RUN // 4
            others = math.prod(box.values()) // box[axis]
            longer = [extents[axis]] * whole + [2 * box[axis]] * (2 * box[axis] < extents[axis])
            if fitting := [n for n in longer if n * others <= most]:
                box[axis] = fitting[0]
                break
        else:
            return box


class TiledBody:
    """Writes the statements: loads into shared memory, the formula, and stores from there."""

    def __init__(self, code: Code, tiles: Tiles, block: str) -> None:
        self._code, self._tiles = code, tiles
        kernel = code.kernel
        numbers = code.unravel(f"({code.index}){block}", tiles.counts)
        self._starts = {axis: f"{number} * {tiles.box[axis]}" for axis, number in numbers.items()}
        # The last tile along an axis is moved back until it is full, so that no load has a branch.
        self._corner = {
            axis: code.declare(
                code.index, f"min({start}, ({code.index}){tiles.extents[axis] - tiles.box[axis]})"
            )
            for axis, start in self._starts.items()
        }
        self._arrays, offset = {}, 0
        for x in tiles.staged:
            c_type = C_TYPES[x.dtype]
            self._arrays[x] = code.declare(
                f"{c_type}* const", f"({c_type}*)(shared + {offset})", ""
            )
            offset += tiles.array_bytes(x.dtype)

        for load, order in tiles.loads.items():
            self._stage(load, order)
        if tiles.loads:
            code.emit("__syncthreads();")
        self._compute([store for store in kernel.stores if store not in tiles.stores])
        if tiles.stores:
            code.emit("__syncthreads();")
        for store, order in tiles.stores.items():
            width = self._probe(store.value, order).pack_size(store.access, ())
            width = math.gcd(width, tiles.extents[order[0]])
            with self._walk(order, width) as (values, cells, inside):
                values.names[store.value] = self._cells(store.value, cells)
                with code.block(f"if ({inside})"):
                    values.store([store])

    def _stage(self, load: Expr, order: Order) -> None:
        is_contiguous = self._probe(load, order).direction(load.detail, load.args)
        width = full_width(load.dtype.itemsize) if is_contiguous else 1
        with self._walk(order, width) as (values, cells, _):
            values.compute([load])
            self._fill(load, values, cells)

    def _compute(self, direct: list[Store]) -> None:
        code, tiles = self._code, self._tiles
        results = [x for x in tiles.staged if x not in tiles.loads]
        if not direct and not results:
            return
        itemsize = min(x.dtype.itemsize for x in [*results, *(store.value for store in direct)])
        order, length = tuple(tiles.extents)[::-1], len(code.kernel.expressions)
        width = full_width(itemsize)
        for store in direct:  # unlike a load, a store of a vector must be aligned
            packed = self._probe(store.value, order).pack_size(store.access, ())
            if packed < min(width, full_width(store.value.dtype.itemsize)):
                width = packed
            width = math.gcd(width, tiles.extents[order[0]])
        with self._walk(order, width, length) as (values, cells, inside):
            for load in tiles.loads:
                values.names[load] = self._cells(load, cells)
            values.compute([store.value for store in code.kernel.stores])
            for x in results:
                self._fill(x, values, cells)
            with code.block(f"if ({inside})"):
                values.store(direct)

    def _probe(self, x: Expr, order: Order) -> Values:
        """It tells how the widest vectors of this value would lie in memory."""
        return Values(self._code, self._corner, full_width(x.dtype.itemsize), order[0])

    def _cells(self, x: Expr, cells: list[str]) -> list[str]:
        return [f"{self._arrays[x]}[{cell}]" for cell in cells]

    def _fill(self, x: Expr, values: Values, cells: list[str]) -> None:
        for lane, cell in enumerate(self._cells(x, cells)):
            self._code.emit(f"{cell} = {values.lane(x, lane)};")

    @contextmanager
    def _walk(
        self, order: Order, widest: int, length: int = 1
    ) -> Iterator[tuple[Values, list[str], str]]:
        """A loop over this thread's part of the tile, for a formula of `length` expressions.

        It gives the values there, each lane's place in a shared array, and the condition that
        the point is not also in the tile before.
        """
        code, box, extents = self._code, self._tiles.box, self._tiles.extents
        first, (pitches, _) = order[0], self._tiles.pitches
        width = math.gcd(widest, box[first])
        steps = [(axis, box[axis] // (width if axis == first else 1)) for axis in reversed(order)]
        steps = [(axis, count) for axis, count in steps if count > 1]
        total = math.prod(count for _, count in steps)
        count = -(-total // THREADS)
        copies = min(count, power_of_two(max(_MOST_EXPRESSIONS // (length * width), 1)))
        code.emit(f"#pragma unroll {copies}")
        with code.block(f"for (int turn = 0; turn < {count}; ++turn)"):
            flat = code.declare("int", f"turn * {THREADS} + threadIdx.x % {THREADS}")
            if total % THREADS:
                code.emit(f"if ({flat} >= {total}) break;")
            local = code.unravel(flat, steps)
            if first in local:
                local[first] = f"{local[first]} * {width}"
            positions, conditions = {}, []
            for axis, extent in extents.items():
                position = code.declare(code.index, f"{self._corner[axis]} + {local.get(axis, 0)}")
                if extent % box[axis]:
                    conditions.append(f"{position} >= {self._starts[axis]}")
                positions[axis] = position
            terms = (f"{step} * {pitches[axis]}" for axis, step in local.items())
            cell = code.declare("int", " + ".join(terms) or "0")
            cells = [f"{cell} + {lane * pitches[first]}" for lane in range(width)]
            values = Values(code, positions, width, first, () if extents[first] % width else None)
            yield values, cells, " && ".join(conditions) or "true"
