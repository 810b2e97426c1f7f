"""Which keys a query sees, and which weights dropout keeps, as expressions of a kernel."""

from typing import Any

from cudnnwrap.ir.expr.operand import apply
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.calls.attention import BATCH, Scoring
from cudnnwrap.library.calls.loops import KernelBuilder, LoopBuilder

LENGTHS = "q_lengths", "kv_lengths"
WORDS_PER_DRAW = 4
"""Philox gives this many random words at once. Each query's first key starts such a group."""


def lengths(loops: KernelBuilder, loop: LoopBuilder, queries: int, keys: int) -> list[Any]:
    """The sample's numbers of queries and keys, of at most these. Its lengths are clamped."""
    if LENGTHS[0] not in loops.layouts:
        return [queries, keys]
    given = (loop.load(name, (loop.index[BATCH],)) for name in LENGTHS)
    return [
        apply("minimum", apply("maximum", n, 0), most) for n, most in zip(given, (queries, keys))
    ]


def visible(scoring: Scoring, query: Expr, key: Expr, queries: Any, keys: Any) -> Expr:
    """Whether a query sees a key, in a sample that has this many of each."""
    seen: Expr = (query < queries) & (key < keys)
    position = _position(scoring, query, queries, keys)
    if scoring.before is not None:
        seen = seen & (key >= position - scoring.before)
    if scoring.after is not None:
        seen = seen & (key <= position + scoring.after)
    return seen


def sees_a_key(scoring: Scoring, query: Expr, queries: Any, keys: Any) -> Expr:
    """If a query sees any key, it sees the one that is nearest to its position."""
    position = _position(scoring, query, queries, keys)
    nearest = apply("maximum", apply("minimum", position, keys - 1), 0)
    return visible(scoring, query, nearest, queries, keys)


def _position(scoring: Scoring, query: Expr, queries: Any, keys: Any) -> Expr:
    return query + (keys - queries) if scoring.from_end else query
