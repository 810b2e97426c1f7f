"""A composed op is one node, with its name and arguments."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph.composite import Composite, composite
from cudnnwrap.graph.node import ancestry
from cudnnwrap.graph.passes.simplify import deduplicate
from cudnnwrap.tensor.tensor import run_all
from tests.both_ways import both_ways
from tests.graph.graphs import an_input
from tests.reference import sample

ARRAY = sample((4, 3), np.float32)
F32 = cw.DataType.FLOAT32


@composite
def scale(x, *, factor):
    return x * factor


@composite
def sum_and_product(a, b):
    return scale(a, factor=1) + b, a * b


def test_it_keeps_its_name_and_arguments_and_has_a_type():
    y = scale(an_input(2, 3, dtype=cw.DataType.INT32), factor=0.5)
    (call,) = y.inputs
    assert (call.op.name, call.op.options, y.shape, y.dtype) == (
        "scale",
        {"factor": 0.5},
        (2, 3),
        F32,
    )


def test_its_errors_come_when_it_is_called():
    with pytest.raises(cw.ShapeError, match="do not broadcast"):
        sum_and_product(an_input(2), an_input(3))


def test_arguments_that_are_equal_but_not_the_same_keep_two_calls_apart():
    x = an_input(2)
    zero, same, negative = deduplicate([scale(x, factor=f) for f in (0.0, 0.0, -0.0)])
    assert zero is same and zero is not negative


@both_ways
def test_derivatives_go_through_nested_ones_and_several_outputs(cpu, run):
    def f(a, b):
        total, product = run_all(sum_and_product, a, b)
        return (total * product).sum()

    assert [g.item() for g in run(cw.grad(f, (0, 1)))(cw.tensor(2.0), cw.tensor(3.0))] == [21, 16]
    assert run(cw.grad(cw.grad(f)))(cw.tensor(2.0), cw.tensor(3.0)).item() == 6


def test_a_compiler_sees_the_public_ones(cpu):
    seen = {}

    def compiler(handler, inputs, results, assignments):
        seen.update(
            (x.op.name, x.op.options) for x in ancestry(results) if isinstance(x.op, Composite)
        )
        return cw.Compiler()(handler, inputs, results, assignments)

    with cw.defaults(compiler=compiler):
        cw.jit(lambda x: cw.softmax(cw.layer_norm(x, 3, eps=0.25), 0))(ARRAY)
    assert seen["softmax"] == {"dim": 0} and seen["layer_norm"]["eps"] == 0.25
