"""Runs an attention engine of cuDNN, between kernels that keep it to what it does well.

Kernels before it copy what it cannot read. Kernels after it write the zeros of all that is
masked, where cuDNN leaves its outputs undefined.
"""

import math

from cudnnwrap.base.descriptors import ALIGNMENT, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.cudnn.execution import EngineOperation
from cudnnwrap.cuda.cudnn.planner import ExecutionPlan, Planner
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.scalar import constant
from cudnnwrap.ir.formulas.random import integer_below
from cudnnwrap.library.attention import masks
from cudnnwrap.library.attention.pipeline import AttentionPipeline
from cudnnwrap.library.calls.attention import (
    BATCH,
    HEADS,
    LENGTH,
    WIDTH,
    AttentionBackward,
    AttentionCall,
    Scoring,
)
from cudnnwrap.library.calls.call import Operands
from cudnnwrap.library.calls.dropout import load_random_state
from cudnnwrap.library.calls.loops import KernelBuilder
from cudnnwrap.library.calls.places import Place
from cudnnwrap.library.handles.kernels import Kernels

_MATRICES = "q", "k", "v", "o", "do", "dq", "dk", "dv"
_TILE = 128
"""Unless it is given lengths, the backward engine scores the rest of a partial tile as 0. That
gives NaN for a log-sum-exp below -88: see NVIDIA/cudnn-frontend, issues 160 and 1072."""
_HUGE = 1e30
"""Replaces the log-sum-exp of a row that is all masked, so that its weights are 0 and not NaN."""


def engine_layouts(call: AttentionCall, deterministic: bool) -> Operands:
    """The buffers of the call's `AttentionGraph`."""
    (batch, heads, queries, keys), operands = call.scores, call.operands
    is_backward = isinstance(call, AttentionBackward)
    layouts = {name: _readable(x) for name, x in operands.items() if name in _MATRICES}
    layouts["lse"] = dense((batch, heads, queries, 1), DataType.FLOAT32)
    if bias := call.bias:
        whole = dense((*bias.shape[:LENGTH], queries, keys), bias.dtype)
        if "dbias" in operands:
            layouts["bias"] = layouts["dbias"] = whole
        elif bias.shape[LENGTH] == 1:
            layouts["bias"] = dense((*bias.shape[:WIDTH], keys), bias.dtype)
        else:
            layouts["bias"] = whole
    if call.lengths or (is_backward and (queries % _TILE or keys % _TILE)):
        layouts |= dict.fromkeys(masks.LENGTHS, dense((batch, 1, 1, 1), DataType.INT32))
    if call.settings.dropout:
        layouts |= dict.fromkeys(("seed", "offset"), dense((1, 1, 1, 1), DataType.INT64))
    if is_backward:
        layouts["delta"] = layouts["lse"]
        if not deterministic and "dbias" not in operands:  # the engine adds to it atomically
            layouts["dq_sums"] = dense(call.q.shape, DataType.FLOAT32)
    return layouts


def _readable(x: TensorDescriptor) -> TensorDescriptor:
    """x if each of its rows is contiguous and aligned, or else the layout of a copy."""
    *outer, inner = x.strides
    aligned = all(step > 0 and step * x.dtype.itemsize % ALIGNMENT == 0 for step in outer)
    return x if inner == 1 and aligned and x.alignment == ALIGNMENT else dense(x.shape, x.dtype)


class AroundEngine(AttentionPipeline):
    def __init__(
        self, call: AttentionCall, kernels: Kernels, planner: Planner, plan: ExecutionPlan
    ) -> None:
        super().__init__(kernels, call, plan.name)
        self.notes, self._call, named = plan.notes, call, self.places
        layouts = engine_layouts(call, planner.options.deterministic)
        named["lse"] = named["lse"].reshape(*layouts["lse"].shape)
        self._lengths = {name: named[name] for name in masks.LENGTHS if name in named}
        can_mask_rows = call.lengths or call.bias is not None
        is_backward = isinstance(call, AttentionBackward)
        given = {
            name: named[name]
            if name in named and named[name].layout == layout
            else self.temporary(layout.shape, layout.dtype)
            for name, layout in layouts.items()
        }
        copies = [x for x in (*_MATRICES, "bias", "dbias") if x in named and given[x] != named[x]]
        written = list(self.operands)[-call.outputs :]
        for name in copies:
            if name not in written:
                self.copy(named[name], given[name])
        if "q_lengths" in given:
            outputs = {f"engine_{name}": given[name] for name in masks.LENGTHS}
            self.add_kernel(_engine_lengths, None, self._lengths, outputs, *call.scores[LENGTH:])
        if "seed" in given:
            outputs = {"key": given["seed"], "offset": given["offset"]}
            self.add_kernel(_engine_seed, None, {"seed": named["seed"]}, outputs)
        if is_backward and can_mask_rows:
            given["lse"] = self.temporary(layouts["lse"].shape, DataType.FLOAT32)
            self.add_kernel(_engine_lse, None, {"lse": named["lse"]}, {"finite": given["lse"]})
        if "dbias" in given:  # the engine may skip the tiles that are masked
            self.clear(given["dbias"])
        engine = EngineOperation(self.runtime, call, planner, plan)
        engine.describe(call.name, layouts)
        self.add(engine, *given.values())
        for name in copies:
            if name in written:
                self.copy(given[name], named[name])
        if can_mask_rows:
            self._zero_what_is_masked(is_backward)

    def _zero_what_is_masked(self, is_backward: bool) -> None:
        call, named = self._call, self.places
        lse, sizes = {"lse": named["lse"]}, call.scores[LENGTH:]
        if not is_backward:
            inputs = self._largest_bias() if call.bias else self._lengths
            self.add_kernel(_mark_masked_rows, call.scoring, inputs, lse, *sizes)
        self.add_kernel(_zero_masked_rows, None, lse, {"x": named["dq" if is_backward else "o"]})
        if is_backward and call.lengths:
            for name in ("dk", "dv"):
                self.add_kernel(_zero_padded_keys, None, self._lengths, {"x": named[name]}, *sizes)

    def _largest_bias(self) -> dict[str, Place]:
        """Add a step that finds, for each query, the largest bias of a key that it may see."""
        call, bias = self._call, self.places["bias"]
        batch = call.scores[BATCH] if call.lengths else bias.shape[BATCH]
        shape = batch, bias.shape[HEADS], call.scores[LENGTH], 1
        result = {"largest": self.temporary(shape, DataType.FLOAT32)}
        inputs = self._lengths | {"bias": bias}
        self.add_kernel(_largest_bias, call.scoring, inputs, result, *call.scores[LENGTH:])
        return result


def _engine_lengths(loops: KernelBuilder, settings: None, queries: int, keys: int) -> None:
    """The engine trusts its lengths, so they are clamped. It is never given an empty sample."""
    loop = loops.over(loops.layouts["engine_q_lengths"])
    for name, count in zip(masks.LENGTHS, masks.lengths(loops, loop, queries, keys)):
        loop.store(f"engine_{name}", apply("maximum", constant(1, DataType.INT32), count))


def _engine_seed(loops: KernelBuilder, settings: None) -> None:
    """cuDNN's offset is a place in one stream, so masks at nearby offsets would overlap."""
    loop, zero = loops.over(loops.layouts["key"]), constant(0, DataType.INT64)
    span = constant(1 << 62, DataType.INT64)
    loop.store("key", integer_below(*load_random_state(loop, "seed"), zero, span))
    loop.store("offset", zero)


def _engine_lse(loops: KernelBuilder, settings: None) -> None:
    loop = loops.over(loops.layouts["lse"])
    lse = loop.load("lse")
    loop.store("finite", where(apply("equal", lse, -math.inf), _HUGE, lse))


def _largest_bias(loops: KernelBuilder, scoring: Scoring, queries: int, keys: int) -> None:
    loop = loops.over(dense((*loops.layouts["largest"].shape[:WIDTH], keys), DataType.FLOAT32))
    lengths = masks.lengths(loops, loop, queries, keys)
    seen = masks.visible(scoring, loop.index[LENGTH], loop.index[WIDTH], *lengths)
    loop.store(
        "largest", where(seen, loop.load("bias"), -math.inf).reduce("max", loop.axes([WIDTH]))
    )


def _mark_masked_rows(loops: KernelBuilder, scoring: Scoring, queries: int, keys: int) -> None:
    """Set the log-sum-exp of each query that sees no key to -inf."""
    loop = loops.over(loops.layouts["lse"])
    if "largest" in loops.layouts:
        masked = apply("equal", loop.load("largest"), -math.inf)
    else:
        masked = ~masks.sees_a_key(
            scoring, loop.index[LENGTH], *masks.lengths(loops, loop, queries, keys)
        )
    loop.store("lse", where(masked, -math.inf, loop.load("lse")))


def _zero_masked_rows(loops: KernelBuilder, settings: None) -> None:
    loop = loops.over(loops.layouts["x"])
    loop.store("x", where(apply("equal", loop.load("lse"), -math.inf), 0, loop.load("x")))


def _zero_padded_keys(loops: KernelBuilder, settings: None, queries: int, keys: int) -> None:
    loop = loops.over(loops.layouts["x"])
    _, length = masks.lengths(loops, loop, queries, keys)
    loop.store("x", where(loop.index[LENGTH] < length, loop.load("x"), 0))
