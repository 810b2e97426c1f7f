"""The CTC loss and recurrent networks, from PyTorch's operands to those of the primitives."""

import math
from collections.abc import Sequence

from cudnnwrap.base.enums import DataType, RNNMode
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.graph.composed.basic import real_floating
from cudnnwrap.graph.composed.linear import cast_for_product, linear
from cudnnwrap.graph.composed.loss import reduced
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.bounds_check import CheckIndices, Mistake, checked, unless_mistaken
from cudnnwrap.graph.ops.constants import constant, positions
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.ops.prefix_sum import cumsum
from cudnnwrap.graph.ops.reduction import drop_axes
from cudnnwrap.graph.ops.slicing import concatenate
from cudnnwrap.graph.sequences.ctc import CTC
from cudnnwrap.graph.sequences.rnn import RNNStack, next_states
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.ir.expr.promotion import promote
from cudnnwrap.ir.formulas.recurrent import state_count
from cudnnwrap.library.calls.ctc import CTCLossDescriptor
from cudnnwrap.library.calls.rnn.descriptor import RNNDescriptor


def length_check(steps: int) -> CheckIndices:
    return CheckIndices(steps + 1, mistake=Mistake.LENGTH)


def _integers(call: str, name: str, x: Node) -> Node:
    if x.size and (x.dtype.is_inexact or x.dtype is DataType.BOOL):
        raise ArgumentTypeError(f"{call}: {name} must be integers; got {x.dtype}")
    return x.astype(DataType.INT64)


def _one_for_each(call: str, name: str, lengths: Node, samples: int) -> Node:
    if lengths.size != samples or lengths.ndim > 1:
        raise ShapeError(
            f"{call}: {name} needs a number for each of the {samples} sequences; got shape "
            f"{lengths.shape}"
        )
    return reshape(_integers(call, name, lengths), (samples,))


@composite
def ctc_loss(
    x: Node,
    targets: Node,
    lengths: Node,
    counts: Node,
    *,
    settings: CTCLossDescriptor,
    reduction: str,
    size: int,
) -> Node:
    """If the targets are concatenated, no sequence has more than `size` labels that matter."""
    shape = x.shape[1:-1]
    is_padded = targets.ndim == 2 and targets.shape[0] == math.prod(shape)
    if x.ndim not in (2, 3) or not x.shape[0] or not (is_padded or targets.ndim == 1):
        raise ShapeError(
            "ctc_loss takes log_probs (T, N, C) or (T, C), with T above 0, and targets (N, S) or "
            f"concatenated; got {x.shape} and {targets.shape}"
        )
    steps, samples, classes = x.shape[0], math.prod(shape), x.shape[-1]
    if settings.blank >= classes:
        raise ArgumentError(f"ctc_loss: blank must be below {classes}; got {settings.blank}")
    x = reshape(widened(real_floating(x, "ctc_loss")), (steps, samples, classes))
    given = _one_for_each("ctc_loss", "input_lengths", lengths, samples)
    counts = _one_for_each("ctc_loss", "target_lengths", counts, samples)
    if not samples:
        return reduced(constant(0, x.dtype, shape), reduction)
    labels, ends = _integers("ctc_loss", "targets", targets), counts
    if not is_padded:
        ends = cumsum(counts, 0)
    if not labels.size:
        labels = constant(settings.blank, DataType.INT64, (samples, 1))
    elif not is_padded:
        at = reshape(ends - counts, (samples, 1)) + positions((samples, size), [1], DataType.INT64)
        labels = gather(labels, 0, [apply("minimum", apply("maximum", at, 0), labels.size - 1)])
    is_used = positions(labels.shape, [1], DataType.INT64) < reshape(counts, (samples, 1))
    is_bad = is_used & ((labels < 0) | (labels >= classes) | apply("equal", labels, settings.blank))
    is_wrong = drop_axes(is_bad.astype(DataType.INT32).reduce("sum", (1,)), (1,)) > 0
    is_wrong |= (counts < 0) | (ends > targets.shape[-1])

    lengths = checked(given, length_check(steps))
    losses = CTC(settings).results(x, labels, apply("minimum", counts, labels.shape[1]), lengths)[0]
    losses = where(apply("equal", lengths, given), losses, math.nan)
    losses = unless_mistaken(losses, is_wrong, Mistake.CTC_TARGETS)
    if reduction == "mean":
        losses = losses / apply("maximum", counts, 1)
    return reduced(reshape(losses, shape), reduction)


@composite
def rnn(
    x: Node, *others: Node, settings: RNNDescriptor, has_lengths: bool, dtype: DataType, size: int
) -> tuple[Node, ...]:
    """From x, the states, the parameters in order and perhaps the lengths, to y and the states.

    It computes in `dtype`. `size` is that of the reserve, or 0 if no gradient will be taken.
    """
    count = state_count(settings.mode)
    x, *states = (each.astype(dtype) for each in (x, *others[:count]))
    parameters = others[count : len(others) - has_lengths]
    space = concatenate(*(reshape(each.astype(dtype), (each.size,)) for each in parameters), axis=0)
    lengths = [
        checked(_one_for_each("rnn", "lengths", each, x.shape[1]), length_check(x.shape[0]))
        for each in others[count + len(parameters) :]
    ]
    if not x.size:
        shape = *x.shape[:2], settings.directions * settings.state_size
        return constant(0, dtype, shape), *states
    return tuple(
        RNNStack(settings, has_lengths, size).results(x, *states, space, *lengths)[: 1 + count]
    )


@composite
def rnn_cell(x: Node, *others: Node, mode: RNNMode, autocast: DataType | None) -> tuple[Node, ...]:
    """From x, the states, both weights and perhaps both biases, to the next states."""
    count = state_count(mode)
    states, weights, biases = others[:count], others[count : count + 2], others[count + 2 :]
    factors = cast_for_product([x, states[0], *weights], autocast)
    from_x, from_h = (
        widened(linear(factors[n], factors[2 + n], *biases[n : n + 1], autocast=None))
        for n in (0, 1)
    )
    after: Sequence[Node] = next_states(
        mode, from_x, from_h, [s.astype(from_x.dtype) for s in states]
    )
    # Autocast leaves a state its precision, or a long sequence's small changes would be lost.
    dtype = promote([factors[0].dtype, *(state.dtype for state in states)])
    return tuple(state.astype(dtype) for state in after)
