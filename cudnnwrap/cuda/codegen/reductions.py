"""The statements of a kernel with reductions.

In the C source, `point` is the position on the kept axes, and `rank` is the thread's number among
those that reduce that point.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cudnnwrap.base.sizes import Size
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES, literal
from cudnnwrap.cuda.codegen.code import Axes, Code
from cudnnwrap.cuda.codegen.geometry import Geometry
from cudnnwrap.cuda.codegen.hardware import WARP
from cudnnwrap.cuda.codegen.join import combined, join
from cudnnwrap.cuda.codegen.numbers import is_at_most
from cudnnwrap.cuda.codegen.short_rows import ShortRows
from cudnnwrap.cuda.codegen.traits import function_calls
from cudnnwrap.cuda.codegen.values import Values
from cudnnwrap.ir.expr.recurrences import Recurrence, recurrences_of
from cudnnwrap.ir.expr.scalar import Expr, walk
from cudnnwrap.ir.kernel import Kernel, Store, identity

_MAX_UNROLLED_COPIES = 72
_MAX_UNROLLED_EXPRESSIONS = 4096
"""Limits on unrolling a reduction fully. The time to compile grows much faster than the length."""
_EXPRESSIONS_IN_A_FUNCTION = 24
"""What a function such as `exp` counts as. Too many copies of it in a loop spill registers."""
_UNROLLED_ITERATIONS, _GENERIC_UNROLLED_ITERATIONS = 8, 4
"""A longer loop is unrolled this far, so that each thread has several loads under way. A generic
kernel has a loop for each width, and so takes longer to compile."""
_MAX_COPIES_OF_FUNCTIONS = 32
"""In a loop that is not unrolled fully."""
_UNROLLED_NARROW_ITERATIONS = 32
"""For a loop whose loads are single elements."""

Totals = dict[Expr, list[str]]
"""The accumulators of each reduction, by lane."""


class _Loop(NamedTuple):
    """One over the reduced axes. Ragged rows have a second, for their edges."""

    axes: Axes
    width: int
    over_edges: bool = False


def _length(kernel: Kernel) -> int:
    """The number of its expressions, with the functions in a reduction's loop written out."""
    return len(kernel.expressions) + function_calls(kernel) * _EXPRESSIONS_IN_A_FUNCTION


class ReductionBody:
    """Writes a kernel's statements for one width. `block` is C for the block's number."""

    def __init__(self, code: Code, geometry: Geometry, block: str) -> None:
        self._code, self._geometry = code, geometry
        kernel, self._inner = code.kernel, len(code.kernel.shape) - 1
        self._loops = [_Loop(geometry.reduced, geometry.width)]
        if geometry.ragged:
            edges = *geometry.reduced[:-1], (self._inner, geometry.ragged.edges)
            self._loops.append(_Loop(edges, 1, over_edges=True))
        if short_rows := ShortRows.of(kernel, geometry):
            short_rows.load(code, block)
        self._aligned = None if is_at_most(geometry.overlap, 0) else ()
        self._point = self._begin(block)
        """What is known outside the loops."""
        if not is_at_most(geometry.chunks, 1):
            self._point.chunk = {geometry.reduced[0][0]: "blockIdx.y"}
        self._held = self._hold() if short_rows else {}
        """The array of each load that is made once for all passes, by iteration and lane."""
        for reductions, stores in kernel.passes:
            self._pass(reductions, stores)
        with code.block("if (live && rank == 0)"):
            self._point.store([store for store in kernel.stores if store.reduced])
        if short_rows:
            short_rows.store(code)

    def _begin(self, block: str) -> Values:
        """Finds this thread's position along the kept axes."""
        code, g, index = self._code, self._geometry, self._code.index
        neighbours = g.threads_per_reduction if g.along_rows else g.points_per_block
        fast = code.arguments.remainder("threadIdx.x", neighbours, "int")
        slow = code.arguments.quotient("threadIdx.x", neighbours, "int")
        rank, point = (fast, slow) if g.along_rows else (slow, fast)
        first = f"({index}){block} * {code.number(g.points_per_block)}"
        code.emit(
            f"const int rank = {rank};",
            f"const {index} point = {first} + {point};",
            f"const bool live = point < {code.number(g.points)};",
        )
        # Threads beyond the last point must still reach the barriers, so they work on that point.
        last = f"({index})({code.number(g.points)} - 1)"
        positions = code.unravel(code.declare(index, f"min(point, {last})"), g.kept)
        values = Values(code, positions, g.width, aligned=self._aligned)
        if not g.along_rows:
            step, skipped = positions[self._inner], "0"
            if not is_at_most(g.overlap, 0):
                is_last = f"{step} == {code.number(g.kept[-1][1])} - 1"
                skipped = code.declare("int", f"{is_last} ? {code.number(g.overlap)} : 0")
                values.skipped = skipped
            values.positions[self._inner] = code.declare(index, f"{step} * {g.width} - {skipped}")
        return values

    def _hold(self) -> dict[Expr, str]:
        """Loads a thread's part of a short row into registers.

        The compiler reads shared memory again after a shuffle, and would then repeat each function.
        """
        code, g, (loop,) = self._code, self._geometry, self._loops
        kernel, step = code.kernel, g.threads_per_reduction
        trip_count, count = g.iterations // step, -(-g.iterations // step)
        if not (kernel.staged and function_calls(kernel) and 1 < step <= WARP and trip_count):
            return {}
        if self._copies(loop, trip_count, serial=False) < trip_count:
            return {}
        loads = [x for x in kernel.expressions if x.op == "load" and x.detail.slot in code.copied]
        held = {x: code.new_name() for x in loads if x.axes & kernel.reduced and not x.args}
        code.emit(*(f"{C_TYPES[x.dtype]} {name}[{count}][{g.width}];" for x, name in held.items()))
        with code.counted(count) as k:
            values = self._values(loop, f"min(rank + {k} * {step}, {g.iterations - 1})")
            values.compute(list(held))
            for load, name in held.items():
                code.emit(*(f"{name}[{k}][{n}] = {x};" for n, x in enumerate(values.names[load])))
        return held

    def _with_held(self, values: Values, k: int | str) -> Values:
        """The values of this thread's iteration `k`, with the loads that `_hold` has made."""
        for load, name in self._held.items():
            values.names[load] = [f"{name}[{k}][{lane}]" for lane in values.lanes(load.axes)]
        return values

    def _pass(self, reductions: list[Expr], stores: list[Store]) -> None:
        """Emits the loops over the reduced axes, and joins the threads' totals after them."""
        code = self._code
        recurrences = recurrences_of(reductions)
        starts = {x: literal(v, x.dtype) for r in recurrences.values() for x, v in r.starts.items()}
        updates = {x: new for each in recurrences.values() for x, new in each.updates.items()}
        totals = self._totals([x for x in reductions if x not in recurrences])
        needed = [*(x.args[0] for x in totals), *(store.value for store in stores)]
        if code.copied:  # the compiler would repeat these in each iteration's branch
            self._point.compute([x for x in walk(needed) if not x.axes & code.kernel.reduced])

        def iteration(state: Totals, values: Values) -> None:
            values.names |= state
            self._accumulate(totals, values)
            values.compute(list(updates.values()))
            for x, new in updates.items():
                code.emit(*(f"{a} = {b};" for a, b in zip(state[x], values.names[new])))
            if stores:
                with code.block("if (live)"):
                    values.store(stores)

        states = []
        for loop in self._loops:
            lanes = Values(code, {}, loop.width).lanes
            state = {
                x: [code.declare(C_TYPES[x.dtype], starts[x], "") for _ in lanes(x.axes)]
                for x in updates
            }
            states.append(state)
            self._write_loop(loop, needed, partial(iteration, state))
        self._finish(totals, recurrences, states)

    def _finish(
        self, totals: Totals, recurrences: dict[Expr, Recurrence], states: list[Totals]
    ) -> None:
        """Joins the threads' totals, and the variables of the recurrences that each loop left."""
        # The parts that wait for the same results are joined together, to share the barriers.
        parts = [x for x in walk(r.result for r in recurrences.values()) if x.op == "reduce"]
        for stage in sorted({1, *(x.stage for x in parts)}):
            own = self._totals([x for x in parts if x.stage == stage])
            for loop, state in zip(self._loops, states):
                values = Values(self._code, {}, loop.width)
                values.names = self._point.names | state
                self._accumulate(own, values)
            self._join(totals | own if stage == 1 else own)
        for reduction, recurrence in recurrences.items():
            self._point.names[reduction] = self._point.names[recurrence.result]

    def _write_loop(
        self, loop: _Loop, needed: list[Expr], iteration: Callable[[Values], None]
    ) -> None:
        """The loop of `n` over this thread's steps of a reduction. `iteration` writes its body.

        The values that are `needed` may be computed also where a thread has no last step.
        """
        code, g, index = self._code, self._geometry, self._code.index
        total = math.prod(steps for _, steps in loop.axes)
        step: int | Size = g.threads_per_reduction * g.chunks
        serial = is_at_most(step, 1)
        start = "0" if serial else f"blockIdx.y * {code.number(g.threads_per_reduction)} + rank"
        end, increment = code.number(total), code.number(step)
        # A long reduction runs backwards, since the L2 cache holds what was written last.
        flat = "n" if is_at_most(g.chunks, 1) else f"({end} - 1 - n)"
        # The compiler would find the trip count by a slow division, in order to unroll the loop.
        if isinstance(step, int) and isinstance(total, int):
            trip_count, rest = divmod(total, step)
            count = str(trip_count)
        else:
            span = f"({end} + {increment} - 1 - ({start}))"
            trip_count, rest = None, 0
            count = code.declare(index, code.arguments.quotient(span, step, index))
        code.emit(f"#pragma unroll {self._copies(loop, trip_count, serial)}")
        head = f"for ({index} k = 0, n = {start}; k < {count}; ++k, n += {increment})"
        with code.block(head), code.recorded() as body:
            for values in self._with_held(self._values(loop, flat), "k").neighbours(g.unrolled):
                iteration(values)
        if trip_count is None or not rest:
            return

        # Only some threads have one more step. It follows the loop, whose length is then constant.
        last = f"{start} + {trip_count * step}"
        if not self._held:  # only held loads use `k`, so the same lines serve
            with code.block(f"if (const {index} n = {last}; n < {end})"):
                code.lines += body
            return
        # Every warp computes it. Outside a branch, the compiler keeps its values for later passes.
        with code.block(f"if (const {index} n = min({last}, ({index}){end} - 1); true)"):
            values = self._with_held(self._values(loop, flat), trip_count)
            values.compute(needed)
            with code.block(f"if ({last} < {end})"):
                iteration(values)

    def _copies(self, loop: _Loop, trip_count: int | None, serial: bool) -> int:
        """How far a loop is unrolled. `trip_count` is None if it depends on symbolic sizes."""
        most = min(_MAX_UNROLLED_COPIES, _MAX_UNROLLED_EXPRESSIONS // _length(self._code.kernel))
        if self._geometry.unrolled:  # each iteration has many loads already
            return 1
        if trip_count is None:
            copies = 1 if loop.over_edges else _GENERIC_UNROLLED_ITERATIONS
        elif serial and trip_count * loop.width <= most:
            return max(trip_count, 1)
        else:
            is_narrow = loop.width == 1 and not loop.over_edges
            copies = _UNROLLED_NARROW_ITERATIONS if is_narrow else _UNROLLED_ITERATIONS
        if functions := function_calls(self._code.kernel):  # other warps hide the wait for memory
            most = min(most, _MAX_COPIES_OF_FUNCTIONS * 2 // max(self._geometry.occupancy, 2))
            if not self._geometry.along_rows:  # each lane also holds totals of its own
                most = min(most, _MAX_COPIES_OF_FUNCTIONS // functions)
        while copies > 2 and copies * loop.width > most:
            copies //= 2
        if trip_count:  # each iteration that is left over waits for its loads, so have few of them
            waits = {n: trip_count // n + trip_count % n for n in range(copies, 0, -1)}
            copies = min(waits, key=waits.__getitem__)
        return copies

    def _values(self, loop: _Loop, flat: str) -> Values:
        """Those at the step of a loop that has this number."""
        code, rows, inner = self._code, self._geometry.ragged, self._inner
        positions = self._point.positions | code.unravel(flat, loop.axes)
        if rows:
            place = rows.edge if loop.over_edges else rows.vector
            positions[inner] = place(code, positions, positions[inner])
        elif self._geometry.along_rows:
            positions[inner] = code.declare(code.index, f"{positions[inner]} * {loop.width}")
        values = Values(
            code, positions, loop.width, aligned=rows.aligned if rows else self._aligned
        )
        values.names |= self._point.names
        return values

    def _totals(self, reductions: list[Expr]) -> Totals:
        return {
            x: [
                self._code.declare(C_TYPES[x.dtype], literal(identity(x), x.dtype), "")
                for _ in self._point.lanes(x.axes)
            ]
            for x in reductions
        }

    def _accumulate(self, totals: Totals, values: Values) -> None:
        values.compute([reduction.args[0] for reduction in totals])
        for reduction, names in totals.items():
            for lane in values.lanes(reduction.axes | self._code.kernel.reduced):
                total = names[lane % len(names)]
                self._code.emit(combined(reduction, total, values.lane(reduction.args[0], lane)))

    def _join(self, totals: Totals) -> None:
        self._point.names |= totals
        if totals and not is_at_most(self._geometry.threads_per_reduction, 1):
            self._code.emit(*join(totals, self._geometry, self._code.arguments))
