"""The machine code of attention: one routine each way, for any batch, heads, lengths and strides.

A block of queries meets one block of keys at a time, as in FlashAttention, and blocks that are
all masked are skipped. Every tile is held transposed, with a query in each lane of a vector. So
a softmax needs no sum across lanes, and the keys and values are never transposed.

Where the processor has dot products of bfloat16, the products of a bfloat16 call use them. The
weights and their gradients are then rounded to that type, as they are on a GPU.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu.llvm import arithmetic, tiles
from cudnnwrap.cpu.llvm.axes import Arguments, generic_routine
from cudnnwrap.cpu.llvm.builder import SIZES, IRValue, LocalVariable, Pointer, unravel
from cudnnwrap.cpu.llvm.exp import exp_of_nonpositive
from cudnnwrap.cpu.llvm.matrices import Matrix, Store, add_to, in_pairs, product, scaled
from cudnnwrap.cpu.llvm.thread_pool import Routine
from cudnnwrap.cpu.llvm.words import PAIR, Types
from cudnnwrap.ir.expr import philox
from cudnnwrap.ir.expr.table import TABLE
from cudnnwrap.library.attention.masks import LENGTHS, WORDS_PER_DRAW
from cudnnwrap.library.calls.attention import Scoring

QUERIES_PER_BLOCK = _KEYS_PER_BLOCK = 64
"""With these, a tile of scores and one of queries fit in the first-level cache."""
_SPARE_ROWS = 16
"""A product's last tile, and a transpose's last square, may reach this far beyond the rows."""
_COARSE = 1024.0
"""A log-sum-exp beyond this is rounded too much for its weights to sum to 1."""


class Form(NamedTuple):
    """What a routine is compiled for."""

    scoring: Scoring
    input_type: DataType
    width: int
    value_width: int
    operands: tuple[tuple[str, DataType, bool], ...]
    """Each buffer's name and type, and whether its last axis is contiguous."""

    @property
    def dtype(self) -> DataType:
        return self.input_type.widened

    @property
    def lanes(self) -> int:
        return tiles.lanes_of(arithmetic.LLVM_TYPES[self.dtype])

    @property
    def uses_pairs(self) -> bool:
        return Types.of(self.input_type).word == PAIR

    def scratch(self, is_backward: bool) -> dict[str, tuple[int, int]]:
        """The rows and columns of each tile in a thread's scratch. "_t" marks a transpose."""
        queries, keys = QUERIES_PER_BLOCK, _KEYS_PER_BLOCK
        width, value_width = (n + -n % self.lanes for n in (self.width, self.value_width))
        shapes = {"q_t": (width, queries), "o_t": (value_width, queries), "rows": (2, queries)}
        shapes |= {"k": (keys, width), "v": (keys, value_width)}
        shapes |= dict.fromkeys(("scores_t", "bias_t", "kept_t"), (keys, queries))
        if is_backward:
            shapes |= {"q": (queries, width), "do": (queries, value_width), "ds_t": (keys, queries)}
            shapes |= {"dq_t": shapes["q_t"], "do_t": shapes["o_t"]}
        if self.uses_pairs:
            largest = max(width, value_width, keys)
            shapes |= dict.fromkeys(("left pairs", "right pairs"), (queries, largest))
        return {name: (rows + _SPARE_ROWS, columns) for name, (rows, columns) in shapes.items()}


class Sizes(NamedTuple):
    """A routine's first numbers. Each operand's origin and five strides follow.

    The first stride leads to another copy of a gradient, which another thread adds to.
    """

    batch: Any
    key_heads: Any
    group: Any
    """The query heads for each key head."""
    queries: Any
    keys: Any
    splits: Any
    """Among how many items the backward routine divides the queries of one key head."""


class _Attention(Routine):
    """What both directions share. The methods work on the current block of queries and of keys."""

    def __init__(self, form: Form) -> None:
        super().__init__(1)
        self._form, self._lanes, arguments = form, form.lanes, Arguments(self)
        self._type = arithmetic.LLVM_TYPES[form.dtype]
        self._extents = Sizes(*arguments.numbers(len(Sizes._fields)))
        self._operands = {}
        for number, (name, dtype, is_contiguous) in enumerate(form.operands):
            origin, *strides = arguments.numbers(6)
            start = self.operand(number, arithmetic.LLVM_TYPES[dtype]) + origin
            self._operands[name] = start, strides[:-1], None if is_contiguous else strides[-1]
        shapes, self._tiles = form.scratch("do" in self._operands), {}
        start = self._operands["scratch"][0] + self.thread * sum(map(math.prod, shapes.values()))
        for name, (rows, columns) in shapes.items():
            self._tiles[name] = Matrix(start, columns)
            start += rows * columns
        self._blocks = (self._extents.queries + (QUERIES_PER_BLOCK - 1)) // QUERIES_PER_BLOCK

    def _matrix(self, name: str, head: IRValue, top: Any, copy: Any = 0) -> Matrix:
        """One head of an operand in the current sample, from row `top` on."""
        start, strides, across = self._operands[name]
        for index, stride in zip((copy, self._sample, head, top), strides):
            start += stride * index
        return Matrix(start, strides[-1], across)

    def _begin_queries(self, sample: IRValue, head: IRValue, block: IRValue) -> None:
        """Make a block of queries the current one, and load them."""
        sizes, form = self._extents, self._form
        self._sample, self._head, self._top = sample, head, block * QUERIES_PER_BLOCK
        self._height = (sizes.queries - self._top).at_most(QUERIES_PER_BLOCK)
        self._lengths = [sizes.queries, sizes.keys]
        if LENGTHS[0] in self._operands:
            given = (
                (self._operands[name][0] + sample).load().to("sext", "i64") for name in LENGTHS
            )
            self._lengths = [n.at_least(0).at_most(most) for n, most in zip(given, self._lengths)]
        self._transpose("q", form.width, self._scale_of_q)

    @property
    def _scale_of_q(self) -> float:
        """Scaled queries would be rounded again for pairs, so their products are scaled instead."""
        return 1.0 if self._form.uses_pairs else self._form.scoring.scale

    def _with_rest_of_scale(self, store: Store) -> Store:
        return scaled(store, self._form.scoring.scale) if self._form.uses_pairs else store

    def _product(
        self, a: Matrix, b: Matrix, rows: Any, depth: Any, columns: Any, store: Store
    ) -> None:
        if self._form.uses_pairs:
            room = (self._tiles[f"{side} pairs"].start for side in ("left", "right"))
            a, b, depth = in_pairs(a, b, rows, depth, columns, *room)
        product(a, b, rows, depth, columns, store)

    def _transpose(self, name: str, width: int, scale: float = 1.0) -> None:
        source = self._matrix(name, self._head, self._top)
        source.transpose_into(self._tiles[f"{name}_t"], self._height, width, scale)

    def _visible_keys(self, first: IRValue, last: IRValue) -> tuple[IRValue, IRValue]:
        """The start and stop of the keys that the queries from `first` to `last` see."""
        scoring = self._form.scoring
        queries, keys = (arithmetic.convert(n, first.element_type) for n in self._lengths)
        shift = keys - queries if scoring.from_end else 0
        start = first * 0 if scoring.before is None else first + shift - scoring.before
        stop = keys if scoring.after is None else (last + shift + (scoring.after + 1)).at_most(keys)
        return start.at_least(0), (first < queries).select(stop, 0)

    @contextmanager
    def _each_block_of_keys(self) -> Iterator[None]:
        """A loop that loads the keys and values, and computes the scores and the dropout mask."""
        form, tile = self._form, self._tiles
        start, stop = self._visible_keys(self._top, self._top + self._height - 1)
        with self.loop(start & -WORDS_PER_DRAW, stop, _KEYS_PER_BLOCK) as self._left:
            self._keys = (stop - self._left).at_most(_KEYS_PER_BLOCK)
            for name, width in (("k", form.width), ("v", form.value_width)):
                source = self._matrix(name, self._head // self._extents.group, self._left)
                source.copy_into(tile[name], self._keys, width)
            if "bias" in self._operands:
                bias = self._matrix("bias", self._head, self._top).from_column(self._left)
                bias.transpose_into(tile["bias_t"], self._height, self._keys)
            if form.scoring.dropout:
                self._draw_mask()
            scores = self._with_rest_of_scale(tile["scores_t"].store)
            self._product(tile["k"], tile["q_t"], self._keys, form.width, self._height, scores)
            with self._each_vector() as first:
                self._add_bias_and_mask(first)
            yield

    def _each_vector(self) -> Any:
        """A loop that gives the first query of each vector, counted within the block."""
        return self.loop(0, self._height, self._lanes)

    def _queries(self, first: IRValue, element_type: str) -> IRValue:
        top = arithmetic.convert(self._top + first, element_type)
        queries: IRValue = self.vector(element_type, range(self._lanes)) + top
        return queries

    def _add_bias_and_mask(self, first: IRValue) -> None:
        """Finish the scores of a vector of queries. Most vectors see all of a block's keys."""
        scores, queries = self._tiles["scores_t"], self._queries(first, "i32")
        if "bias" in self._operands:
            with self.loop(0, self._keys) as row:
                add_to(scores)(row, first, self._tiles["bias_t"].load(row, first), None)
        left, keys = (n.to("trunc", "i32") for n in (self._left, self._keys))
        start, stop = (key - left for key in self._visible_keys(queries, queries))
        with self.when(((start > 0) | (stop < keys)).any()), self.loop(0, self._keys) as row:
            key = row.to("trunc", "i32")
            seen = (key >= start) & (key < stop)
            scores.store(row, first, seen.select(scores.load(row, first), -math.inf))

    def _draw_mask(self) -> None:
        """Fill a tile with dropout's factors. The mask is that of `attention/blocks.py`."""
        sizes, p = self._extents, self._form.scoring.dropout
        seed, offset = ((self._operands["seed"][0] + n).load() for n in (0, 1))
        draws_per_query = (sizes.keys + (WORDS_PER_DRAW - 1)) // WORDS_PER_DRAW
        head = self._sample * sizes.key_heads * sizes.group + self._head
        factor = self.constant(1 / (1 - p) if p < 1 else 0, self._type, self._lanes)
        with self._each_vector() as first:
            draws = (self._queries(first, "i64") + head * sizes.queries) * draws_per_query
            with self.loop(0, self._keys, WORDS_PER_DRAW) as row:
                words = philox.block_words(
                    seed, offset, draws + (self._left + row) // WORDS_PER_DRAW
                )
                for n, word in enumerate(words):
                    kept = word >= round(p * 2**32)
                    self._tiles["kept_t"].store(row + n, first, kept.select(factor, 0))

    def _dropped(self, value: IRValue, row: IRValue, first: IRValue) -> IRValue:
        return (
            value * self._tiles["kept_t"].load(row, first) if self._form.scoring.dropout else value
        )

    def _lse(self, first: IRValue) -> tuple[Pointer, IRValue]:
        """Where a vector's log-sum-exps are, and the mask of its queries."""
        start = self._matrix("lse", self._head, self._top + first).start
        return start, tiles.first_lanes(self, self._height - first, self._lanes)

    def _clear(self, name: str, rows: int) -> None:
        self._tiles[name].start.clear(rows * QUERIES_PER_BLOCK * SIZES[self._type])

    def _exp(self, x: IRValue) -> IRValue:
        if self._type == "float":
            return exp_of_nonpositive(x)
        return arithmetic.apply(TABLE["exp"], [x], self._type)


class _Forward(_Attention):
    """An item of work is a block of queries. Softmax keeps a running maximum and sum for each."""

    def __init__(self, form: Form) -> None:
        super().__init__(form)
        sizes, tile = self._extents, self._tiles
        extents = sizes.batch, sizes.key_heads * sizes.group, self._blocks
        self._largest, self._total = 0, 1  # their rows in the tile "rows"
        with self.loop(*self.item_range(math.prod(extents))) as item:
            self._begin_queries(*unravel(item, extents))
            self._clear("o_t", form.value_width)
            self._clear("rows", 2)
            with self._each_vector() as first:
                lowest = self.constant(-math.inf, self._type, self._lanes)
                tile["rows"].store(self._largest, first, lowest)
            with self._each_block_of_keys():
                with self._each_vector() as first:
                    self._softmax(first)
                values, sums = tile["v"].transposed(), add_to(tile["o_t"])
                self._product(
                    values, tile["scores_t"], form.value_width, self._keys, self._height, sums
                )
            with self._each_vector() as first:
                self._normalize(first)
            o = self._matrix("o", self._head, self._top)
            o.fill_from_transpose(tile["o_t"], self._height, form.value_width, o.store)

    def _softmax(self, first: IRValue) -> None:
        """Turn scores into powers, and rescale what was summed under the earlier maximum."""
        scores, rows = self._tiles["scores_t"], self._tiles["rows"]
        before = rows.load(self._largest, first)
        largest = LocalVariable(before)
        with self.loop(0, self._keys) as row:
            largest.set(scores.load(row, first).at_least(largest.get()))
        shift = _zero_if_masked(largest.get())
        total = LocalVariable(self.constant(0, self._type, self._lanes))
        with self.loop(0, self._keys) as row:
            power = self._exp(scores.load(row, first) - shift)
            total.set(total.get() + power)
            scores.store(row, first, self._dropped(power, row, first))
        factor = self._exp(before - shift)
        rows.store(self._largest, first, largest.get())
        rows.store(self._total, first, rows.load(self._total, first) * factor + total.get())
        self._scale_output(first, factor)

    def _normalize(self, first: IRValue) -> None:
        largest, total = (self._tiles["rows"].load(n, first) for n in (self._largest, self._total))
        lse, mask = self._lse(first)
        lse.store(largest + arithmetic.apply(TABLE["log"], [total], self._type), mask)
        one = self.constant(1, self._type, self._lanes)
        self._scale_output(first, total.equals(0).select(0, one / total))

    def _scale_output(self, first: IRValue, factor: IRValue) -> None:
        output = self._tiles["o_t"]
        with self.loop(0, self._form.value_width) as row:
            output.store(row, first, output.load(row, first) * factor)


class _Backward(_Attention):
    """An item of work is a key head, with every `splits`-th block of its queries.

    Each split has its own dk and dv, and each part its own dbias, unless their stride is 0.
    """

    def __init__(self, form: Form) -> None:
        super().__init__(form)
        sizes = self._extents
        extents = sizes.batch, sizes.key_heads, sizes.splits
        with self.loop(*self.item_range(math.prod(extents))) as item:
            self._sample, key_head, split = unravel(item, extents)
            dk, dv = (self._matrix(name, key_head, 0, split) for name in ("dk", "dv"))
            dk.clear(sizes.keys, form.width)
            dv.clear(sizes.keys, form.value_width)
            with (
                self.loop(key_head * sizes.group, (key_head + 1) * sizes.group) as head,
                self.loop(split, self._blocks, sizes.splits) as block,
            ):
                self._begin_queries(self._sample, head, block)
                self._add_gradients(dk, dv)

    def _add_gradients(self, dk: Matrix, dv: Matrix) -> None:
        form, tile, count = self._form, self._tiles, self._height
        width, value_width, scale = form.width, form.value_width, form.scoring.scale
        self._matrix("q", self._head, self._top).copy_into(
            tile["q"], count, width, self._scale_of_q
        )
        self._matrix("do", self._head, self._top).copy_into(tile["do"], count, value_width)
        self._transpose("o", value_width)
        self._transpose("do", value_width)
        self._clear("dq_t", width)
        with self._each_vector() as first:
            self._store_delta(first)
        if "bias" in self._operands:
            self._store_corrections()
        with self._each_block_of_keys():
            weights, ds, keys = tile["scores_t"], tile["ds_t"], self._keys
            self._product(tile["v"], tile["do_t"], keys, value_width, count, ds.store)
            with self._each_vector() as first:
                self._softmax_gradient(first)
            to_dk, to_dv = (add_to(total.from_row(self._left)) for total in (dk, dv))
            self._product(weights, tile["do"], keys, count, value_width, to_dv)
            self._product(ds, tile["q"], keys, count, width, self._with_rest_of_scale(to_dk))
            self._product(tile["k"].transposed(), ds, width, keys, count, add_to(tile["dq_t"]))
            if "dbias" in self._operands:
                dbias = self._matrix("dbias", self._head, self._top, self.part).from_column(
                    self._left
                )
                dbias.fill_from_transpose(ds, count, keys, add_to(dbias))
        dq = self._matrix("dq", self._head, self._top)
        dq.fill_from_transpose(tile["dq_t"], count, width, dq.store, scale)

    def _store_delta(self, first: IRValue) -> None:
        """`sum(o * do)` equals the weighted mean of a query's weight gradients."""
        total = LocalVariable(self.constant(0, self._type, self._lanes))
        with self.loop(0, self._form.value_width) as row:
            o, do = (self._tiles[name].load(row, first) for name in ("o_t", "do_t"))
            total.set(self.multiply_add(o, do, total.get()))
        self._tiles["rows"].store(0, first, total.get())

    def _shift(self, first: IRValue) -> IRValue:
        """What a vector of queries subtracts from its scores, for the logarithms of the weights."""
        lse, mask = self._lse(first)
        return _zero_if_masked(lse.load(self._lanes, mask))

    def _store_corrections(self) -> None:
        """Store each query's factor for its weights. It is 1, unless a mask such as -1e9 hides
        all the keys of some query; then the weights are summed again."""
        rows, one = self._tiles["rows"], self.constant(1, self._type, self._lanes)
        coarse = LocalVariable(one * 0)
        with self._each_vector() as first:
            shift = self._shift(first)
            coarse.set((shift * shift > _COARSE**2).select(one, coarse.get()))
            rows.store(1, first, one)
        with self.when((coarse.get() > 0).any()):
            with self._each_vector() as first:
                rows.store(1, first, one * 0)
            with self._each_block_of_keys(), self._each_vector() as first:
                shift = self._shift(first)
                with self.loop(0, self._keys) as row:
                    weight = self._exp(self._tiles["scores_t"].load(row, first) - shift)
                    rows.store(1, first, rows.load(1, first) + weight)
            with self._each_vector() as first:
                total = rows.load(1, first)
                rows.store(1, first, total.equals(0).select(0, one / total))

    def _softmax_gradient(self, first: IRValue) -> None:
        """Replace the scores by the weights, and the weights' gradient by that of the scores."""
        tile, shift = self._tiles, self._shift(first)
        delta = tile["rows"].load(0, first)
        with self.loop(0, self._keys) as row:
            weight = self._exp(tile["scores_t"].load(row, first) - shift)
            if "bias" in self._operands:
                weight *= tile["rows"].load(1, first)
            tile["scores_t"].store(row, first, self._dropped(weight, row, first))
            gradient = self._dropped(tile["ds_t"].load(row, first), row, first)
            tile["ds_t"].store(row, first, weight * (gradient - delta))


def _zero_if_masked(shift: IRValue) -> IRValue:
    """A query that sees no key subtracts 0 from its scores, since -inf would give NaN."""
    return shift.equals(-math.inf).select(0, shift)


forward, backward = generic_routine(_Forward), generic_routine(_Backward)
