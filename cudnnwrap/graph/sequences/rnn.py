"""A recurrent network and its gradient as library calls. Higher derivatives come from a scan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import DataType, RNNMode
from cudnnwrap.graph.control.scan import scan
from cudnnwrap.graph.derivatives import Pullback, input_cotangents
from cudnnwrap.graph.node import Cotangents, Node, ValueType
from cudnnwrap.graph.op_kinds import LibraryCall, MultiOutputOp
from cudnnwrap.graph.ops.constants import positions
from cudnnwrap.graph.ops.layout import packed, reshape, transpose
from cudnnwrap.graph.ops.matmul import matmul
from cudnnwrap.graph.ops.reduction import zeros
from cudnnwrap.graph.ops.slicing import concatenate, slice_axis
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.operand import where, widened
from cudnnwrap.ir.formulas.recurrent import CellState, cell, state_count
from cudnnwrap.library.calls.rnn.descriptor import GATES, RNNDescriptor, name_suffix
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class _RNNOp(MultiOutputOp, LibraryCall):
    """The inputs start with x, hx, an LSTM's cx, the weight space, and any lengths."""

    settings: RNNDescriptor
    has_lengths: bool

    @property
    def _states(self) -> int:
        return state_count(self.settings.mode)

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        return [packed(x) for x in inputs]

    def multiplications(self, layouts: Sequence[TensorDescriptor]) -> int:
        passes = 1 + (isinstance(self, RNNStackGradient) and self.weight_gradient)
        matrices = replace(self.settings, bias=False).weight_space().size
        return passes * layouts[0].shape[0] * layouts[0].shape[1] * matrices

    def _lengths(self, layouts: Sequence[TensorDescriptor]) -> TensorDescriptor | None:
        return layouts[2 + self._states] if self.has_lengths else None

    def by_formula(self, x: Node, *others: Node) -> list[Node]:
        """The same y and final states, from ops that have derivatives of any order."""
        rnn, (steps, samples, _), dtype = self.settings, x.shape, x.dtype
        *initial, space = map(widened, others[: self._states + 1])
        step = positions((steps, samples, 1), [0], DataType.INT64)
        active = step < (reshape(others[-1], (samples, 1)) if self.has_lengths else steps)
        parameters, x = {}, where(active, widened(x), 0)
        for name, view in rnn.parameters(space.dtype).items():
            start = view.offset // space.dtype.itemsize
            part = slice_axis(space, 0, slice(start, start + view.descriptor.size))
            parameters[name] = reshape(part, view.descriptor.shape)

        finals: list[list[Node]] = []
        for layer in range(rnn.num_layers):
            outputs = []
            for direction in range(rnn.directions):
                suffix = name_suffix(layer, direction)
                w_ih, w_hh = parameters[f"weight_ih{suffix}"], parameters[f"weight_hh{suffix}"]
                none = zeros(w_ih.shape[:1], x.dtype)
                b_ih, b_hh = (parameters.get(f"bias_{side}{suffix}", none) for side in ("ih", "hh"))
                from_x = matmul(reshape(x, (steps * samples, -1)), transpose(w_ih))
                from_x = reshape(from_x + b_ih, (steps, samples, -1))
                own = slice(len(finals), len(finals) + 1)
                states = [reshape(slice_axis(s, 0, own), s.shape[1:]) for s in initial]
                shared = [
                    w_hh,
                    b_hh,
                    *([parameters[f"weight_hr{suffix}"]] if rnn.proj_size else []),
                ]
                body = _Step(rnn.mode, len(states))
                *states, y = scan(body, states, [from_x, active], shared, steps, bool(direction))
                finals.append([reshape(s, (1, *s.shape)) for s in states])
                outputs.append(y)
            x = concatenate(*outputs, axis=2)
        return [
            y.astype(dtype) for y in (x, *(concatenate(*each, axis=0) for each in zip(*finals)))
        ]


@dataclass(frozen=True)
class RNNStack(_RNNOp):
    """Gives y, the final states and, unless `reserve_size` is 0, the reserve for the gradient."""

    reserve_size: int
    name = "rnn_forward"

    def infer_outputs(self, *inputs: Node) -> Sequence[ValueType]:
        x, rnn = inputs[0], self.settings
        types = [((*x.shape[:2], rnn.directions * rnn.state_size), x.dtype)]
        types += [(state.shape, x.dtype) for state in inputs[1 : 1 + self._states]]
        return [*types, ((self.reserve_size,), DataType.UINT8)] if self.reserve_size else types

    def keeping(self, used: frozenset[int]) -> "RNNStack":
        return self if 1 + self._states in used else replace(self, reserve_size=0)

    def vjp_outputs(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        if not self.reserve_size:
            return input_cotangents(self.by_formula, node.inputs, cotangents, wanted)
        *results, reserve = self.outputs(node)
        given = [zeros(y.shape, y.dtype) if g is None else g for y, g in zip(results, cotangents)]
        gradient = RNNStackGradient(self.settings, self.has_lengths, wanted[1 + self._states])
        found = gradient.results(*node.inputs, results[0], *given, reserve)
        return [*found, None, None][: len(node.inputs)]

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        return handler.cudnn.rnn_forward(
            self.settings, layouts[0], self._lengths(layouts), training=self.reserve_size > 0
        )


@dataclass(frozen=True)
class RNNStackGradient(_RNNOp):
    """From the inputs of `RNNStack`, y, the cotangents and the reserve, to the inputs' ones."""

    weight_gradient: bool
    name = "rnn_backward"

    def infer_outputs(self, *inputs: Node) -> Sequence[ValueType]:
        return [(x.shape, x.dtype) for x in inputs[: 1 + self._states + self.weight_gradient]]

    def vjp_outputs(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        # The formula computes y and what the reserve holds again, so those get no cotangent.
        y = 2 + self._states + self.has_lengths
        sources = tuple(number < len(cotangents) for number in range(y))
        gradient = Pullback(self.by_formula, (True,) * (1 + self._states), sources)
        inputs, needed = ([*each[:y], *each[y + 1 : -1]] for each in (node.inputs, wanted))
        found = input_cotangents(gradient, inputs, cotangents, needed)
        return [*found[:y], None, *found[y:], None]

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        return handler.cudnn.rnn_backward(
            self.settings, layouts[0], self._lengths(layouts), weight_gradient=self.weight_gradient
        )


def next_states(mode: RNNMode, from_x: Node, from_h: Node, states: Sequence[Node]) -> list[Node]:
    """One step of a cell. The last axis of both products has all gates, with their biases."""
    axis, width = from_x.ndim - 1, from_x.shape[-1] // len(GATES[mode])
    of_x, of_h = (
        [slice_axis(x, axis, slice(n * width, (n + 1) * width)) for n in range(len(GATES[mode]))]
        for x in (from_x, from_h)
    )
    return list(cell(mode, of_x, of_h, CellState(*states))[1][: len(states)])


@dataclass(frozen=True)
class _Step:
    """The body of the scan. A step that is not active leaves the states, and gives zeros."""

    mode: RNNMode
    states: int

    def __call__(self, *nodes: Node) -> list[Node]:
        before = nodes[: self.states]
        from_x, active, weight, bias, *projection = nodes[self.states :]
        h, *c = next_states(self.mode, from_x, matmul(before[0], transpose(weight)) + bias, before)
        h = matmul(h, transpose(projection[0])) if projection else h
        return [
            *(where(active, new, old) for new, old in zip((h, *c), before)),
            where(active, h, 0),
        ]
