"""Attention from matrix products and kernels, for one block of queries at a time.

Only one block's scores exist at once, so the workspace grows in proportion to the length. The
query heads that share a key head are stacked as the rows of one product.
"""

import math
from collections.abc import Callable, Iterator

from cudnnwrap.base.enums import DataType
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.formulas import random
from cudnnwrap.library.attention import masks
from cudnnwrap.library.attention.pipeline import AttentionPipeline
from cudnnwrap.library.calls.attention import (
    HEADS,
    LENGTH,
    WIDTH,
    AttentionBackward,
    AttentionCall,
    Scoring,
)
from cudnnwrap.library.calls.dropout import load_random_state
from cudnnwrap.library.calls.loops import KernelBuilder, LoopBuilder
from cudnnwrap.library.calls.places import Place
from cudnnwrap.library.handles.cublas import Cublas
from cudnnwrap.library.handles.kernels import Kernels

IN_BLOCKS = "blocks of queries"
"""The name of the algorithm."""
_LEAST_QUERIES = 128
"""A block of fewer would spend more time on reading the keys than on its products."""
_SCORES_PER_BLOCK = 1 << 21
"""A small problem has larger blocks, up to this many scores, and so fewer launches."""
_KEY_MULTIPLE = 8
"""A block's keys start and end at a multiple of this, so that its rows are aligned."""


def in_blocks(call: AttentionCall, kernels: Kernels, cublas: Cublas) -> AttentionPipeline:
    blocks = _Blocks(call, kernels, cublas)
    if isinstance(call, AttentionBackward):
        blocks.add_backward()
    else:
        blocks.add_forward()
    return blocks


class _Blocks(AttentionPipeline):
    def __init__(self, call: AttentionCall, kernels: Kernels, cublas: Cublas) -> None:
        super().__init__(kernels, call, IN_BLOCKS)
        self._call, self._cublas, self._dtype = call, cublas, call.q.dtype.widened
        batch, heads, queries, keys = call.scores
        multiple = max(_SCORES_PER_BLOCK // (batch * heads * keys * _LEAST_QUERIES), 1)
        self._height = min(multiple * _LEAST_QUERIES, queries)
        self._k, self._v = (self._row_major(self.places[name]) for name in "kv")
        self._lse = self.places["lse"].reshape(batch, heads, queries, 1)

    def add_forward(self) -> None:
        q, o = self.places["q"], self.places["o"]
        q_block, o_block = self._block(q.shape[WIDTH]), self._block(o.shape[WIDTH])
        weights = self._block(self._call.scores[WIDTH])
        for rows, keys in self._ranges():
            k, v = (x.part(LENGTH, keys) for x in (self._k, self._v))
            p = self._product(self._load(q, rows, q_block), k.transpose(), weights)
            outputs = {"scores": p, "lse": self._lse.part(LENGTH, rows)}
            self._add_on_scores(_softmax, rows, keys, {}, outputs)
            self.copy(self._product(p, v, o_block), o.part(LENGTH, rows))

    def add_backward(self) -> None:
        named, scale = self.places, self._call.scoring.scale
        q_block, dq_block = (self._block(named["q"].shape[WIDTH]) for _ in range(2))
        do_block = self._block(named["o"].shape[WIDTH])
        weights, gradients = (self._block(self._call.scores[WIDTH]) for _ in range(2))
        term = self.temporary((max(self._k.layout.size, self._v.layout.size),), self._dtype)
        totals = {name: named[name] for name in named if name in ("dk", "dv", "dbias")}
        if is_half := self._call.q.dtype.is_half:
            totals = {name: self.temporary(x.shape, self._dtype) for name, x in totals.items()}
        for total in totals.values():
            self.clear(total)
        delta = self.temporary(self._lse.shape, self._dtype)
        self.add_kernel(_row_products, None, {x: named[x] for x in ("o", "do")}, {"delta": delta})
        for rows, keys in self._ranges():
            k, v = (x.part(LENGTH, keys) for x in (self._k, self._v))
            q, do = self._load(named["q"], rows, q_block), self._load(named["do"], rows, do_block)
            p = self._product(q, k.transpose(), weights)
            ds = self._product(do, v.transpose(), gradients)
            inputs = {
                "lse": self._lse.part(LENGTH, rows),
                "delta": delta.part(LENGTH, rows),
            }
            self._add_on_scores(_softmax_gradient, rows, keys, inputs, {"scores": p, "ds": ds})
            self.copy(self._product(ds, k, dq_block), named["dq"].part(LENGTH, rows), scale)
            for name, left, right, factor in (("dv", p, do, 1.0), ("dk", ds, q, scale)):
                total = totals[name].part(LENGTH, keys)
                self._multiply(self._stacked(left).transpose(), self._stacked(right), term)
                self.copy(term.reshape(*total.shape), total, factor, accumulate=True)
            if "dbias" in totals:
                total = totals["dbias"].part(LENGTH, rows).part(WIDTH, keys)
                self.copy(ds, total, accumulate=True)
        if is_half:
            for name, total in totals.items():
                self.copy(total, named[name])

    def _ranges(self) -> Iterator[tuple[range, range]]:
        """Each block's queries, and the keys that the causal mask and the window leave them."""
        scoring, (queries, keys) = self._call.scoring, self._call.scores[LENGTH:]
        shift = keys - queries if scoring.from_end else 0
        # A diagonal that depends on the lengths is not known until the call runs.
        is_known = not (scoring.from_end and self._call.lengths)
        for top in range(0, queries, self._height):
            rows, start, stop = range(top, min(top + self._height, queries)), 0, keys
            if is_known and scoring.before is not None:
                start = min(max(rows.start + shift - scoring.before, 0), keys - 1)
            if is_known and scoring.after is not None:
                stop = max(rows.stop + shift + scoring.after, start + 1)
            stop = min(stop + -stop % _KEY_MULTIPLE, keys)
            yield rows, range(start - start % _KEY_MULTIPLE, stop)

    def _row_major(self, x: Place) -> Place:
        if x.layout.dtype is self._dtype and x.layout.is_dense_in((0, 1, 2, 3)):
            return x.reshape(*x.shape)
        return self.copy(x, self.temporary(x.shape, self._dtype))

    def _block(self, width: int) -> Place:
        """Room for a row of this width for each query of a block."""
        return self.temporary((*self._call.scores[:LENGTH], self._height, width), self._dtype)

    def _load(self, x: Place, rows: range, block: Place) -> Place:
        part = x.part(LENGTH, rows)
        return self.copy(part, block.reshape(*part.shape))

    def _stacked(self, block: Place) -> Place:
        """A block as one matrix for each key head."""
        batch, heads, rows, width = block.shape
        key_heads = self._k.shape[HEADS]
        return block.reshape(batch * key_heads, heads // key_heads * rows, width)

    def _product(self, block: Place, keys: Place, into: Place) -> Place:
        """Multiply a block by a part of k or v, or by its transpose."""
        self._multiply(self._stacked(block), keys.merge_batches(), into)
        return into.reshape(*block.shape[:WIDTH], keys.shape[WIDTH])

    def _multiply(self, a: Place, b: Place, into: Place) -> None:
        self.add(self._cublas.matmul(a.layout, b.layout), a, b, into)

    def _add_on_scores(
        self,
        define: Callable[..., None],
        rows: range,
        keys: range,
        inputs: dict[str, Place],
        outputs: dict[str, Place],
    ) -> None:
        named = self.places
        inputs = inputs | {name: named[name] for name in (*masks.LENGTHS, "seed") if name in named}
        if "bias" in named:
            inputs["bias"] = named["bias"].part(LENGTH, rows).part(WIDTH, keys)
        numbers = rows.start, keys.start, *self._call.scores[LENGTH:]
        self.add_kernel(define, self._call.scoring, inputs, outputs, *numbers)


def _scores(
    loops: KernelBuilder, scoring: Scoring, top: int, left: int, queries: int, keys: int
) -> tuple[LoopBuilder, Expr, Callable[[Expr], Expr]]:
    """A loop over a block, its scaled and masked scores, and the function that applies dropout."""
    loop = loops.over(loops.layouts["scores"])
    sample, head, row, column = loop.index
    query, key = row + top, column + left
    scores = loop.load("scores") * scoring.scale
    if "bias" in loops.layouts:
        scores = scores + loop.load("bias")
    lengths = masks.lengths(loops, loop, queries, keys)
    scores = where(masks.visible(scoring, query, key, *lengths), scores, -math.inf)
    if not scoring.dropout:
        return loop, scores, lambda x: x
    heads = loops.layouts["scores"].shape[HEADS]
    line = (sample.astype(DataType.INT64) * heads + head) * queries + query
    index = line * (keys + -keys % masks.WORDS_PER_DRAW) + key
    kept = random.dropout_mask(*load_random_state(loop, "seed"), index, scoring.dropout)
    return loop, scores, lambda x: random.masked(x, kept, scoring.dropout)


def _softmax(loops: KernelBuilder, scoring: Scoring, *numbers: int) -> None:
    """Replace the scores by the weights, and store each row's log-sum-exp."""
    loop, scores, dropout = _scores(loops, scoring, *numbers)
    keys = loop.axes([WIDTH])
    largest = _zero_if_masked(scores.reduce("max", keys))
    powers = apply("exp", scores - largest)
    total = powers.reduce("sum", keys)
    loop.store("scores", dropout(_share(powers, total)))
    loop.store("lse", largest + apply("log", total))


def _softmax_gradient(loops: KernelBuilder, scoring: Scoring, *numbers: int) -> None:
    """Replace the scores by the weights, and the weights' gradient by that of the scores."""
    loop, scores, dropout = _scores(loops, scoring, *numbers)
    weights = apply("exp", scores - _zero_if_masked(loop.load("lse")))
    if "bias" in loops.layouts:  # beside a mask such as -1e9, lse has lost the sum's logarithm
        weights = _share(weights, weights.reduce("sum", loop.axes([WIDTH])))
    loop.store("scores", dropout(weights))
    loop.store("ds", weights * (dropout(loop.load("ds")) - loop.load("delta")))


def _share(part: Expr, total: Expr) -> Expr:
    result: Expr = part / where(apply("equal", total, 0), 1, total)
    return result


def _zero_if_masked(shift: Expr) -> Expr:
    """A row that is all masked subtracts 0 from its scores, since -inf would give NaN."""
    result: Expr = where(apply("equal", shift, -math.inf), 0, shift)
    return result


def _row_products(loops: KernelBuilder, settings: None) -> None:
    """`sum(o * do)` equals the weighted mean of a row's weight gradients, which softmax needs."""
    loop = loops.over(loops.layouts["o"])
    loop.store("delta", (loop.load("o") * loop.load("do")).reduce("sum", loop.axes([WIDTH])))
