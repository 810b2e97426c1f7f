"""Composed ops become primitives."""

from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.passes.expand import expand
from cudnnwrap.graph.passes.simplify import deduplicate
from cudnnwrap.ir.expr.operand import apply
from tests.graph.graphs import an_input, op_names


@composite
def square(x):
    return x * x


@composite
def powers(x):
    return square(x), apply("exp", x), square(square(x))


def test_nested_ops_are_expanded_and_unused_outputs_dropped():
    first, _, last = powers(an_input(3))
    assert op_names([first, last]) == ["powers", "output", "output"]
    assert op_names(deduplicate(expand([first, last]))) == ["multiply", "multiply"]


def test_the_primitives_take_the_place_of_the_op_in_program_order():
    x = an_input(3)
    roots = [-x, square(x), abs(x)]
    assert op_names(expand(roots)) == ["negative", "multiply", "abs"]


def test_custom_derivatives_are_dropped():
    x = an_input(3)
    assert expand([with_derivative(x, [-x], lambda g: [g])]) == [x]
