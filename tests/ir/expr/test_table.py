"""A new row of the elementwise table needs no change to a backend."""

import dataclasses

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.ir.expr import table
from cudnnwrap.ir.expr.table import TABLE, ElementwiseRow, Typing
from cudnnwrap.ir.expr.terms import Libm, X, Y, select

LONG = 1 << 15  # enough for the CPU to compile the kernel


def add_row(monkeypatch, name, typing, function, term, derivative=table.PIECEWISE_CONSTANT):
    def on_numpy(*operands, out):
        out[...] = function(*operands)

    row = ElementwiseRow(name, typing, on_numpy, term, derivative, "A row for a test.")
    monkeypatch.setitem(TABLE, name, row)
    return cw.jit(lambda *operands: operands[0]._apply(name, *operands))


def test_a_formula_with_fractions_and_a_function(h, monkeypatch):
    def function(a, b):
        return np.where((a > 0) & (a < 0.7), np.copysign(a, b), -0.25 * (a - (b - 1)))

    term = select((X > 0) & (X < 0.7), Libm("copysign", X, Y), -0.25 * (X - (Y - 1)))
    new = add_row(monkeypatch, "_formula", Typing.FLOAT, function, term)
    a, b = np.random.default_rng(0).standard_normal((2, LONG), np.float32)
    np.testing.assert_array_equal(new(a, b).numpy(), function(a, b))


def test_integers_wrap_and_keep_their_sign_within_a_formula(h, monkeypatch):
    new = add_row(monkeypatch, "_wraps", Typing.COMPARISON, lambda a, b: a + b < a, X + Y < X)
    a = np.resize(np.int32([2**31 - 1, -5, 5, 1]), LONG)
    b = np.resize(np.int32([1, 10, -10, 1]), LONG)
    np.testing.assert_array_equal(new(a, b).numpy(), np.resize([True, False, True, False], LONG))


def test_a_row_must_state_its_derivative():
    (field,) = (each for each in dataclasses.fields(ElementwiseRow) if each.name == "derivative")
    assert field.default is dataclasses.MISSING


def test_a_row_without_a_derivative_raises_where_a_constant_one_gives_zero(cpu, monkeypatch):
    add_row(monkeypatch, "_opaque", Typing.FLOAT, np.negative, -X, table.not_differentiable("new"))
    x = cw.tensor([1.5])
    with pytest.raises(cw.StateError, match="new has no derivative"):
        cw.grad(lambda x: x._apply("_opaque", x).sum())(x)
    assert cw.grad(lambda x: (cw.floor(x) + x).sum())(x).tolist() == [1.0]
