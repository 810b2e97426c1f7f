"""The kernels of the recurrent schedules. Each does what the operands that it is given call for.

A step that is not `active` leaves the state as it is, and has no gradient. Each gate is an operand
of its own, such as "gates 0", since a kernel cannot store at a computed index.
"""

import functools
import operator
from typing import Any

from cudnnwrap.base.enums import RNNMode
from cudnnwrap.ir.expr.operand import where
from cudnnwrap.ir.expr.scalar import Expr, constant
from cudnnwrap.ir.formulas import random, recurrent
from cudnnwrap.ir.formulas.recurrent import CellState
from cudnnwrap.library.calls.call import Operands
from cudnnwrap.library.calls.dropout import count_draw, draw_mask
from cudnnwrap.library.calls.loops import Index, LoopBuilder


def _optional(loop: LoopBuilder, operands: Operands, name: str) -> Expr | None:
    return loop.load(name) if name in operands else None


def _each(loop: LoopBuilder, operands: Operands, name: str, at: Index | None = None) -> list[Expr]:
    """The values of the operands "name 0", "name 1" and so on."""
    return [loop.load(each, at) for each in operands if each.startswith(f"{name} ")]


def _if_active(loop: LoopBuilder, operands: Operands, value: Any, otherwise: Any = 0) -> Any:
    return where(loop.load("active"), value, otherwise) if "active" in operands else value


def mark_active(loop: LoopBuilder, operands: Operands) -> None:
    step, sequence = loop.index
    loop.store("active", step < loop.load("lengths", (sequence,)))


def take_draw(loop: LoopBuilder, operands: Operands) -> None:
    """Keep the random state, and count a draw."""
    loop.store("draw", loop.load("state"))
    count_draw(loop)


def pass_on(loop: LoopBuilder, operands: Operands, dropout: float) -> None:
    """Between layers, either way: the sum of the terms, with dropout and zeros for the padding."""
    value = functools.reduce(operator.add, _each(loop, operands, "term"))
    if "draw" in operands:
        shape = operands["y"].shape
        kept = draw_mask(loop, "draw", shape, range(len(shape)), dropout)
        value = random.masked(value, kept, dropout)
    loop.store("y", _if_active(loop, operands, value))


def cell_forward(loop: LoopBuilder, operands: Operands, mode: RNNMode, training: bool) -> None:
    from_x, from_h = _each(loop, operands, "gates"), _each(loop, operands, "from_h")
    for products, name in (from_x, "bias_ih"), (from_h, "bias_hh"):
        for gate, bias in enumerate(_each(loop, operands, name, loop.index[1:])):
            products[gate] += bias
    before = CellState(*(_optional(loop, operands, name) for name in ("h_before", "c_before")))
    gates, after = recurrent.cell(mode, from_x, from_h, before)
    if "unprojected" in operands:
        loop.store("unprojected", after.h)
    else:
        loop.store("h", _if_active(loop, operands, after.h, before.h))
    if mode is RNNMode.LSTM:
        loop.store("c", _if_active(loop, operands, after.c, before.c))
    if training:
        for gate, value in enumerate(gates):
            loop.store(f"gates {gate}", value)
        if mode is RNNMode.GRU:
            loop.store("from_h 2", from_h[2])


def projection_forward(loop: LoopBuilder, operands: Operands) -> None:
    loop.store("h", _if_active(loop, operands, loop.load("h"), loop.load("h_before")))


def start_backward(loop: LoopBuilder, operands: Operands) -> None:
    loop.store("dh 1", loop.load("dhy"))
    loop.store("dh 2", constant(0, operands["dh 2"].dtype))


def _state_gradient(loop: LoopBuilder, operands: Operands) -> Expr:
    """The sum of what comes from the output, through the next step's product, and past that."""
    return functools.reduce(operator.add, _each(loop, operands, "dh"))


def projection_backward(loop: LoopBuilder, operands: Operands) -> None:
    dh = _state_gradient(loop, operands)
    loop.store("dh 0", _if_active(loop, operands, dh))
    if "active" in operands:
        loop.store("dh 2", where(loop.load("active"), 0, dh))


def cell_backward(loop: LoopBuilder, operands: Operands, mode: RNNMode) -> None:
    gates, dh = _each(loop, operands, "gates"), _state_gradient(loop, operands)
    of_h: Any = ()
    past_product = constant(0, dh.dtype)
    if mode is RNNMode.LSTM:
        c_before, c, dc = map(loop.load, ("c_before", "c", "dc"))
        of_x, dc_before = recurrent.lstm_gradient(gates, c_before, c, CellState(dh, dc))
        loop.store("dc", _if_active(loop, operands, dc_before, dc))
    elif mode is RNNMode.GRU:
        new_from_h, h_before = loop.load("from_h 2"), loop.load("h_before")
        of_x, of_h, past_product = recurrent.gru_gradient(gates, new_from_h, h_before, dh)
    else:
        of_x = [recurrent.plain_gradient(mode, gates[0], dh)]
    for name, gradients in ("gates", of_x), ("from_h", of_h):
        for gate, gradient in enumerate(gradients):
            loop.store(f"{name} {gate}", _if_active(loop, operands, gradient))
    if "dh 2" in operands:
        loop.store("dh 2", _if_active(loop, operands, past_product, dh))


def sum_rows(loop: LoopBuilder, operands: Operands) -> None:
    loop.store("y", loop.load("x").reduce("sum", loop.axes([0])), loop.index[1:])
