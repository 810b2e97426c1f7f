"""Fewer nodes for the same values."""

import cudnnwrap as cw
from cudnnwrap.graph.ops.layout import transpose
from cudnnwrap.ir.expr.operand import apply
from tests.graph.graphs import an_input, laid_out, op_names

BF16 = cw.DataType.BFLOAT16
F32 = cw.DataType.FLOAT32


def test_repeated_work_is_done_once():
    x = an_input(3)
    assert op_names(laid_out(apply("exp", x) + apply("exp", x))) == ["exp", "add"]


def test_arithmetic_on_constants_is_done_at_once():
    x = an_input(3)
    (y,) = laid_out(x * apply("sqrt", x.constant(3, F32) + 1))
    assert op_names([y]) == ["multiply"] and y.inputs[1].base.op.value == 2


def test_widening_and_rounding_back_cancel_but_not_the_reverse():
    half, full = an_input(3, dtype=BF16), an_input(3)
    assert laid_out(half.astype(F32).astype(BF16)) == [half]
    assert op_names(laid_out(full.astype(BF16).astype(F32))) == ["cast", "cast"]


def test_a_weight_and_its_transpose_share_one_cast():
    w = an_input(3, 4)
    cast, transposed = laid_out(w.astype(BF16), transpose(w).astype(BF16))
    assert transposed.base is cast
