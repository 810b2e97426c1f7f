"""One step of a recurrent cell, and its gradient. Gates are in cuDNN's and PyTorch's order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnnwrap.base.enums import RNNMode
from cudnnwrap.ir.expr.operand import apply, where


class CellState(NamedTuple):
    """The hidden state and an LSTM's cell state, or their gradients. What is unused is None."""

    h: Any
    c: Any = None


def state_count(mode: RNNMode) -> int:
    return 2 if mode is RNNMode.LSTM else 1


def cell(
    mode: RNNMode, from_x: Sequence[Any], from_h: Sequence[Any], before: CellState
) -> tuple[Sequence[Any], CellState]:
    """The value of each gate and the new state, from each gate's two products with their biases."""
    sums = [a + b for a, b in zip(from_x, from_h)]
    if mode is RNNMode.LSTM:
        i, f, g, o = map(apply, ("sigmoid", "sigmoid", "tanh", "sigmoid"), sums)
        c = f * before.c + i * g
        return (i, f, g, o), CellState(o * apply("tanh", c), c)
    if mode is RNNMode.GRU:
        r, z = (apply("sigmoid", each) for each in sums[:2])
        n = apply("tanh", from_x[2] + r * from_h[2])
        return (r, z, n), CellState((1 - z) * n + z * before.h)
    h = apply("tanh", *sums) if mode is RNNMode.TANH else apply("_at_least", *sums, 0)
    return (h,), CellState(h)


def lstm_gradient(
    gates: Sequence[Any], c_before: Any, c: Any, gradient: CellState
) -> tuple[Sequence[Any], Any]:
    """The gradients of the gates' sums, and that of the cell state before."""
    (i, f, g, o), squashed = gates, apply("tanh", c)
    dc = gradient.c + gradient.h * o * (1 - squashed * squashed)
    of_sums = (
        dc * g * i * (1 - i),
        dc * c_before * f * (1 - f),
        dc * i * (1 - g * g),
        gradient.h * squashed * o * (1 - o),
    )
    return of_sums, dc * f


def gru_gradient(
    gates: Sequence[Any], new_from_h: Any, h_before: Any, dh: Any
) -> tuple[Sequence[Any], Sequence[Any], Any]:
    """The gradients of the products with x and with h, and what reaches h past the products."""
    r, z, n = gates
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * new_from_h * r * (1 - r), dh * (h_before - n) * z * (1 - z)
    return (dr, dz, dn), (dr, dz, dn * r), dh * z


def plain_gradient(mode: RNNMode, h: Any, dh: Any) -> Any:
    """The gradient of the one sum of a ReLU or tanh cell."""
    return dh * (1 - h * h) if mode is RNNMode.TANH else where(h <= 0, 0, dh)
