"""Which nodes are computed once, and which again by each user."""

from dataclasses import replace

import pytest

from cudnnwrap.graph.ops.matmul import matmul
from cudnnwrap.graph.passes.materialize import choose_materialized
from cudnnwrap.ir.expr.operand import apply
from tests.graph.graphs import an_input, laid_out


def materialized(handler, *results, cheap=True):
    info = replace(handler.info, cheap_arithmetic=cheap, cheap_functions=False)
    return [x.op.name for x in choose_materialized(laid_out(*results), [], info).nodes if x.inputs]


def test_a_chain_is_one_expression(cpu):
    assert materialized(cpu, -apply("exp", an_input(8) * 2)) == ["negative"]


def test_a_shared_value_is_repeated_only_if_that_is_cheap(cpu):
    x = an_input(8)
    product, power = x * 2, apply("exp", x)
    assert materialized(cpu, -product, abs(product)) == ["negative", "abs"]
    assert materialized(cpu, -product, abs(product), cheap=False)[0] == "multiply"
    assert materialized(cpu, -power, abs(power))[0] == "exp"


def test_a_shared_value_of_many_inputs_is_not_repeated(cpu):
    total = an_input(8) * an_input(8) + an_input(8)
    assert materialized(cpu, -total, abs(total))[0] == "add"


def test_what_is_broadcast_or_read_by_a_library_is_materialized(cpu):
    x, vector = an_input(8, 8), apply("sqrt", an_input(8) + 1)
    assert materialized(cpu, matmul(x * vector, x)) == ["sqrt", "multiply", "matmul"]


@pytest.mark.parametrize(("kernels", "is_stored"), [(2, False), (4, True)])
def test_a_sum_is_stored_once_many_kernels_would_repeat_it(cpu, kernels, is_stored):
    total = an_input(4, 5, 6, 7) + an_input(4, 5, 6, 7)
    sums = [total.reduce("sum", (axis,)) for axis in range(kernels)]
    assert ("add" in materialized(cpu, *sums)) == is_stored
