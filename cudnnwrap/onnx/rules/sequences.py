"""Attention, recurrent layers, and the transforms that have a body."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnnwrap.base.enums import DataType, RNNMode
from cudnnwrap.graph.composed.linear import matmul
from cudnnwrap.graph.composed.shaping import repeat
from cudnnwrap.graph.composed.softmax import softmax
from cudnnwrap.graph.control.cond import Cond, Select
from cudnnwrap.graph.control.scan import Scan
from cudnnwrap.graph.node import Node, NodeFunction
from cudnnwrap.graph.ops.constants import positions
from cudnnwrap.graph.ops.layout import reshape, transpose
from cudnnwrap.graph.ops.slicing import concatenate, slice_axis
from cudnnwrap.graph.sequences.attention import Attention
from cudnnwrap.graph.sequences.rnn import RNNStack
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.ir.formulas.recurrent import state_count
from cudnnwrap.library.calls.attention import AttentionDescriptor
from cudnnwrap.library.calls.rnn.descriptor import RNNDescriptor, name_suffix
from cudnnwrap.onnx.translator import Result, Translator, rule

_CELLS = {
    RNNMode.LSTM: ("LSTM", (0, 3, 1, 2)),
    RNNMode.GRU: ("GRU", (1, 0, 2)),
    RNNMode.TANH: ("RNN", (0,)),
    RNNMode.RELU: ("RNN", (0,)),
}
"""ONNX's op, and the numbers of our gates in its order."""


@rule(Attention)
def _attention(
    t: Translator, y: Node, *inputs: Node, settings: AttentionDescriptor, has_bias: bool
) -> Result:
    """As products and a softmax, which runtimes fuse, and which need no recent opset."""
    if settings.dropout:
        t.refuse("its dropout draws random numbers; pass dropout_p=0 in evaluation mode")
    q, k, v, *bias = map(widened, inputs)
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (repeat(x, repeats=group, axis=1) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if settings.scale is None else settings.scale
    scores = sum(bias, matmul(q, transpose(k, (0, 1, 3, 2)), autocast=None) * scale)
    if settings.causal:
        query, key = (positions(scores.shape[2:], [axis], DataType.INT64) for axis in (0, 1))
        scores = where(key <= query, scores, -math.inf)
    weights = softmax(scores, dim=-1)
    if has_bias:  # a query that sees no key gives zeros, where a softmax gives NaN
        weights = where(apply("equal", scores.reduce("max", (3,)), -math.inf), 0, weights)
    return matmul(weights, v, autocast=None).astype(y.dtype)


@rule("rnn")
def _rnn(
    t: Translator, y: Node, *inputs: Node, settings: RNNDescriptor, has_lengths: bool, **rest: Any
) -> Sequence[Result] | None:
    """One ONNX node for each layer, with both its directions."""
    if settings.proj_size:  # ONNX's LSTM has no projection
        return None
    count, names = state_count(settings.mode), list(settings.parameters())
    x, *others = (each.astype(y.dtype.widened) for each in inputs[: 1 + count + len(names)])
    parameters, (steps, samples, _) = dict(zip(names, others[count:])), x.shape
    lengths = reshape(inputs[-1].astype(DataType.INT32), (samples,)) if has_lengths else None
    (op_type, gates), directions = _CELLS[settings.mode], settings.directions
    rows = np.arange(len(gates) * settings.hidden_size).reshape(len(gates), -1)[list(gates)].ravel()

    def stacked(name: str, layer: int) -> Node:
        """A parameter of both directions, with its gates in ONNX's order."""
        each = [parameters[name + name_suffix(layer, way)] for way in range(directions)]
        both = concatenate(*(reshape(part, (1, *part.shape)) for part in each), axis=0)
        return t.node(t.op("Gather", both, rows, axis=1), both.shape, both.dtype)

    finals = []
    for layer in range(settings.num_layers):
        own = slice(layer * directions, (layer + 1) * directions)
        first = [slice_axis(state, 0, own) for state in others[:count]]
        weights, bias = (stacked("weight_ih", layer), stacked("weight_hh", layer)), None
        if settings.bias:
            bias = concatenate(stacked("bias_ih", layer), stacked("bias_hh", layer), axis=1)
        operands = x, *weights, bias, lengths, *first
        output, *ends = t.ops(op_type, 1 + count, *operands, **_cell_attributes(settings))
        x = t.node(output, (steps, directions, samples, settings.hidden_size), x.dtype)
        x = reshape(transpose(x, (0, 2, 1, 3)), y.shape)
        last = [t.node(end, state.shape, x.dtype) for end, state in zip(ends, first)]
        if lengths is not None:  # an empty sequence keeps its state, where runtimes give zeros
            last = [where(reshape(lengths, (samples, 1)) > 0, *pair) for pair in zip(last, first)]
        finals.append(last)
    states = [concatenate(*each, axis=0) for each in zip(*finals)]
    return [each.astype(y.dtype) for each in (x, *states)]


def _cell_attributes(rnn: RNNDescriptor) -> dict[str, Any]:
    direction = "bidirectional" if rnn.bidirectional else "forward"
    attributes: dict[str, Any] = {"hidden_size": rnn.hidden_size, "direction": direction}
    if rnn.mode is RNNMode.GRU:
        attributes["linear_before_reset"] = 1
    if rnn.mode is RNNMode.RELU:
        attributes["activations"] = ("Relu",) * rnn.directions
    return attributes


@rule(RNNStack)
def _rnn_as_scan(t: Translator, y: Node, *inputs: Node, **settings: Any) -> Sequence[Result]:
    return RNNStack(**settings).by_formula(*inputs)


@rule(Scan)
def _scan(
    t: Translator, y: Node, *inputs: Node, body: NodeFunction, reverse: bool, **settings: Any
) -> Sequence[Result]:
    """It leaves out the last stacks, of the old carries, which only a derivative reads."""
    count, end = settings["carries"], settings["carries"] + settings["sequences"]
    # ONNX takes the length from the sequences, so it needs at least one.
    carries, given = inputs[:count], inputs[count:end]
    sequences = given or [positions((settings["length"],), [0], DataType.INT64)]

    def step(*nodes: Node) -> Sequence[Node]:
        results = body(*nodes[:end], *nodes[count + len(sequences) :])
        return results[: len(results) - count]

    types = [(x.shape, x.dtype) for x in carries] + [(x.shape[1:], x.dtype) for x in sequences]
    graph = t.body(step, types, *inputs[end:])
    attributes = {"body": graph, "num_scan_inputs": len(sequences)}
    if reverse:
        attributes["scan_input_directions"] = (1,) * len(sequences)
        if stacks := len(graph.outputs) - count:
            attributes["scan_output_directions"] = (1,) * stacks
    return t.ops("Scan", len(graph.outputs), *carries, *sequences, **attributes)


@rule(Cond, Select)
def _cond(
    t: Translator, y: Node, *inputs: Node, bodies: Sequence[NodeFunction], operands: int
) -> Sequence[Result]:
    if_false, if_true = (t.body(body, [], *inputs[1:]) for body in bodies)
    return t.ops("If", len(if_true.outputs), inputs[0], then_branch=if_true, else_branch=if_false)
