"""An op has a derivative, or says that it has none."""

import pytest

import cudnnwrap as cw
from cudnnwrap.graph.derivatives import pull_back
from cudnnwrap.graph.node import NoDerivativeError, Op
from cudnnwrap.graph.ops.gather import scatter
from tests.graph.graphs import an_input


def test_an_op_that_states_no_derivative_raises():
    class Mystery(Op):
        pass

    x = an_input(3)
    with pytest.raises(NoDerivativeError, match="mystery has no derivative"):
        pull_back(lambda x: [Mystery()(x) + x], [x], [x], [True])


def test_it_does_not_raise_if_no_wanted_input_is_behind_it():
    class Mystery(Op):
        pass

    a, b, g = an_input(3), an_input(3), an_input(3)
    assert pull_back(lambda a, b: [Mystery()(a) + b], [a, b], [g], [False, True]) == [g]


def test_a_scattered_maximum_does_not_take_the_derivative_of_a_sum():
    rows, values, g = an_input(4, dtype=cw.DataType.INT64), an_input(4, 2), an_input(3, 2)
    (of_sum,) = pull_back(lambda v: [scatter("sum", rows, v, 3)], [values], [g], [True])
    assert of_sum.op.name == "gather"
    with pytest.raises(NoDerivativeError, match="scatter max"):
        pull_back(lambda v: [scatter("max", rows, v, 3)], [values], [g], [True])
