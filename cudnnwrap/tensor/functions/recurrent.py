"""Recurrent networks: whole sequences in one call, and single steps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cudnnwrap.base.descriptors import Shape, dense
from cudnnwrap.base.enums import DataType, RNNMode
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.graph.composed import sequences as composed
from cudnnwrap.graph.composed.linear import product_type
from cudnnwrap.ir.formulas.recurrent import state_count
from cudnnwrap.library.calls.call import require_settings
from cudnnwrap.library.calls.rnn.descriptor import GATES, RNNDescriptor
from cudnnwrap.tensor.functions.operands import if_given, to_tensors
from cudnnwrap.tensor.functions.random import dropout
from cudnnwrap.tensor.functions.shaping import concatenate
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, filled, host_array, run_all

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

State = Tensor | Any
"""The hidden state or, for an LSTM, a tuple of it and the cell state."""


def rnn(
    descriptor: RNNDescriptor,
    input: ArrayLike,
    parameters: Mapping[str, ArrayLike],
    hx: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    lengths: ArrayLike | None = None,
    training: bool = True,
) -> tuple[Tensor, State]:
    """Runs a stack of recurrent layers over a batch of sequences. It follows `autocast`.

    `layers.RNN`, `layers.LSTM` and `layers.GRU` hold the parameters, and call this.

    Args:
        descriptor: the cell, the sizes, the layers and their dropout.
        input: shape (steps, batch, input_size).
        parameters: one for each name and shape in `descriptor.parameters()`.
        hx: the initial hidden state, (layers * directions, batch, state_size). An LSTM takes a
            tuple of that and the cell state, whose last axis is `hidden_size`. None means zeros.
        lengths: each sequence's number of steps, from 0 to `steps`, after which its input is
            ignored and its output is 0. One that is out of range is reported as a bad index is.
        training: whether dropout applies.

    Returns:
        The last layer's hidden state at each step, (steps, batch, directions * state_size); and
        the state after each sequence's own last step, in the form of `hx`.

    Example:
        >>> descriptor = cw.RNNDescriptor(cw.RNNMode.RELU, 1, 1, bias=False)
        >>> weights = {"weight_ih_l0": [[1.0]], "weight_hh_l0": [[10.0]]}
        >>> y, h = cw.rnn(descriptor, [[[1.0]], [[2.0]], [[3.0]]], weights, lengths=[2])
        >>> y.ravel().tolist(), h.item()
        ([1.0, 12.0, 0.0], 12.0)
    """
    require_settings("rnn", descriptor, RNNDescriptor, "an")
    shapes, given = _shapes(descriptor), _given_states("rnn", descriptor.mode, hx)
    if not isinstance(parameters, Mapping) or parameters.keys() != shapes.keys():
        got = (
            ", ".join(parameters) if isinstance(parameters, Mapping) else type(parameters).__name__
        )
        raise ArgumentError(f"rnn takes a dict of the parameters {', '.join(shapes)}; got {got}")
    x, *others = to_tensors([input, *map(parameters.__getitem__, shapes), *given])
    weights = dict(zip(shapes, others))
    if x.ndim != 3 or x.shape[2] != descriptor.input_size:
        raise ShapeError(f"rnn takes shape (steps, batch, {descriptor.input_size}); got {x.shape}")
    for name, shape in shapes.items():
        _require_shape("rnn", name, weights[name], shape)
    dtype = _float_type("rnn", [x, *others], modes.autocast)
    leading = descriptor.num_layers * descriptor.directions, x.shape[1]
    sizes = (descriptor.state_size, descriptor.hidden_size)[: state_count(descriptor.mode)]
    states = _states("rnn", x, others[len(shapes) :], [(*leading, n) for n in sizes], dtype)
    if lengths is not None and not isinstance(lengths, Tensor):
        composed.length_check(len(x)).check_on_host(host_array(lengths))

    if not (training and descriptor.dropout and descriptor.num_layers > 1):
        y, *finals = _stack(descriptor, x, states, list(weights.values()), lengths, dtype)
        return y, _state(finals)
    # Layer by layer, so that every derivative and every backend has the same masks.
    by_layer, count = [], descriptor.directions
    for layer in range(descriptor.num_layers):
        x = dropout(x, descriptor.dropout) if layer else x
        single = replace(descriptor, input_size=x.shape[2], num_layers=1)
        own = [weights[name.replace("_l0", f"_l{layer}")] for name in _shapes(single)]
        initial = [state[layer * count : (layer + 1) * count] for state in states]
        x, *finals = _stack(single, x, initial, own, lengths, dtype)
        by_layer.append(finals)
    return x, _state([concatenate(parts) for parts in zip(*by_layer)])


def rnn_cell(
    mode: RNNMode,
    input: ArrayLike,
    hx: ArrayLike | tuple[ArrayLike, ArrayLike] | None,
    weight_ih: ArrayLike,
    weight_hh: ArrayLike,
    bias_ih: ArrayLike | None = None,
    bias_hh: ArrayLike | None = None,
) -> State:
    """One step of a recurrent cell, for a loop of your own.

    Its products follow `autocast`, and the state keeps its precision.

    Args:
        mode: the cell, which has G gates: 4 for an LSTM, 3 for a GRU, and otherwise 1.
        input: shape (..., input_size).
        hx: the hidden state, (..., hidden_size). An LSTM takes a tuple of that and the cell
            state. None means zeros.
        weight_ih: shape (G * hidden_size, input_size).
        weight_hh: shape (G * hidden_size, hidden_size).
        bias_ih, bias_hh: both of shape (G * hidden_size,), or both None.

    Returns:
        The next state, in the form of `hx`.
    """
    given = _given_states("rnn_cell", RNNMode.require(mode, "mode"), hx)
    if (bias_ih is None) != (bias_hh is None):
        raise ArgumentError("rnn_cell takes both biases or neither")
    biases = *if_given(bias_ih), *if_given(bias_hh)
    x, w_ih, w_hh, *others = to_tensors([input, weight_ih, weight_hh, *given, *biases])
    size = w_hh.shape[-1] if w_hh.ndim else 0
    rows = len(GATES[mode]) * size
    _require_shape("rnn_cell", "weight_hh", w_hh, (rows, size))
    _require_shape("rnn_cell", "weight_ih", w_ih, (rows, *x.shape[-1:]))
    dtype, shapes = (
        _float_type("rnn_cell", [x, w_ih], None),
        [(*x.shape[:-1], size)] * state_count(mode),
    )
    states = _states("rnn_cell", x, others[: len(given)], shapes, dtype)
    operands = x, *states, w_ih, w_hh, *others[len(given) :]
    return _state(run_all(composed.rnn_cell, *operands, mode=mode, autocast=modes.autocast))


def _stack(
    descriptor: RNNDescriptor,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: ArrayLike | None,
    dtype: DataType,
) -> list[Tensor]:
    """Layers with no dropout between them, as one call."""
    settings, size = replace(descriptor, dropout=0.0) if descriptor.dropout else descriptor, 0
    if x.size and (modes.gradients or modes.transforming):
        # Each backend has its own form of the reserve, so only it knows the size.
        of_lengths = None if lengths is None else dense(x.shape[1:2], DataType.INT64)
        forward = x.handler.cudnn.rnn_forward(
            settings, dense(x.shape, dtype), of_lengths, training=True
        )
        size = forward.outputs[-1].nbytes
    operands = x, *states, *weights, *if_given(lengths)
    return run_all(
        composed.rnn,
        *operands,
        settings=settings,
        has_lengths=lengths is not None,
        dtype=dtype,
        size=size,
    )


@functools.lru_cache(maxsize=256)
def _shapes(descriptor: RNNDescriptor) -> dict[str, Shape]:
    return {name: view.descriptor.shape for name, view in descriptor.parameters().items()}


def _given_states(call: str, mode: RNNMode, hx: Any) -> Sequence[Any]:
    if hx is None or mode is not RNNMode.LSTM:
        return if_given(hx)
    if not isinstance(hx, tuple | list) or len(hx) != 2:
        raise ArgumentTypeError(f"{call}: an LSTM's hx is a tuple (h, c); got {type(hx).__name__}")
    return hx


def _states(
    call: str, x: Tensor, given: Sequence[Tensor], shapes: Sequence[Shape], dtype: DataType
) -> Sequence[Tensor]:
    for name, state, shape in zip(("the hidden state", "the cell state"), given, shapes):
        _require_shape(call, name, state, shape)
    return given or [filled(x._context, shape, 0, dtype) for shape in shapes]


def _state(states: Sequence[Tensor]) -> State:
    return tuple(states) if len(states) > 1 else states[0]


def _require_shape(call: str, name: str, x: Tensor, shape: Shape) -> None:
    if x.shape != shape:
        raise ShapeError(f"{call}: {name} must have shape {shape}; got {x.shape}")


def _float_type(call: str, operands: Sequence[Tensor], autocast: DataType | None) -> DataType:
    if not (dtype := product_type([x.dtype for x in operands], autocast)).is_float:
        raise ArgumentTypeError(f"{call} takes real floating-point numbers; got {dtype}")
    return dtype
