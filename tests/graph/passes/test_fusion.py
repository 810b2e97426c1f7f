"""Which nodes share a kernel."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph.ops.layout import transpose
from cudnnwrap.graph.ops.matmul import matmul
from cudnnwrap.ir.expr.operand import apply
from tests.graph.graphs import an_input, labels
from tests.reference import sample


def test_a_row_and_its_reductions_are_one_kernel(cpu):
    x = an_input(64, 1000)
    powers = apply("exp", x - x.reduce("max", (1,)))
    assert len(labels(cpu, [powers / powers.reduce("sum", (1,))])) == 1


def test_a_long_column_is_reduced_before_it_is_used(cpu):
    x = an_input(1000, 64)
    assert labels(cpu, [x - x.reduce("sum", (0,))]) == [
        "kernel [1000, 64]: sum",
        "kernel [1000, 64]: subtract",
    ]


def test_reductions_over_different_axes_are_apart(cpu):
    x = an_input(30, 30)
    assert len(labels(cpu, [x.reduce("sum", (0,)), x.reduce("max", (0,))])) == 1
    assert len(labels(cpu, [x.reduce("sum", (0,)), x.reduce("max", (1,))])) == 2


def test_a_value_read_at_another_index_is_stored_first(cpu):
    y = apply("exp", an_input(4, 4))
    assert labels(cpu, [y, y + transpose(y)]) == ["kernel [4, 4]: exp", "kernel [4, 4]: add"]


def test_a_kernel_joins_none_before_the_call_that_it_reads(cpu):
    y = -an_input(4, 4)
    assert labels(cpu, [y + matmul(y, y)]) == [
        "kernel [4, 4]: negative",
        "matmul",
        "kernel [4, 4]: add",
    ]


def test_without_fusion_each_op_is_a_step(cpu):
    assert len(labels(cpu, [-abs(an_input(3)) * 2], fused=False)) == 3


@pytest.mark.parametrize(
    "shape", [(2, 3), (5, 8, 3, 3), (70, 4, 9, 9), (3, 2, 300, 307), (3001, 8), (1500, 64, 2, 2)]
)
@pytest.mark.parametrize("last", [False, True])
def test_statistics_in_one_pass_survive_a_large_mean_and_an_outlier(h, shape, last):
    x = sample(shape, np.float32) + 1000
    x[(0, 0, 0, 0)[: len(shape)]] = 1e5
    mean, variance = (
        cw.Variable(np.zeros(shape[1], np.float32), requires_grad=False) for _ in "ab"
    )
    given = cw.tensor(np.moveaxis(x, 1, -1).copy()) if last else cw.tensor(x)
    given = given.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if last else given
    step = cw.jit(lambda x: cw.batch_norm(x, mean, variance, training=True, momentum=1))
    step(given)
    axes = (0, *range(2, x.ndim))
    np.testing.assert_allclose(mean.numpy(), x.mean(axes, np.float64), rtol=1e-5)
    np.testing.assert_allclose(variance.numpy(), x.var(axes, np.float64, ddof=1), rtol=2e-4)
    assert any("sum" in label and "m2" in label for label in step.plan.steps)


def test_group_norm_and_its_activation_take_two_passes_over_the_input(cpu):
    x, vector = np.ones((2, 12, 9, 9), np.float32), np.ones(12, np.float32)
    step = cw.jit(lambda x, w, b: cw.silu(cw.group_norm(x, 3, w, b)))
    step(x, vector, vector)
    assert str(step.plan).count("kernel [") == 3 and str(step.plan).count("[2, 12, 9, 9]:") == 2


@pytest.mark.parametrize("shape", [(0, 6, 5), (2, 6, 0)])
def test_group_norm_of_nothing_gives_its_weight_no_gradient(cpu, shape):
    x = np.ones(shape, np.float32)
    gradient = cw.grad(lambda w: cw.group_norm(x, 3, w).sum())(cw.ones(6))
    assert gradient.tolist() == [0] * 6
