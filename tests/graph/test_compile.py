"""All passes together leave every result as it was."""

import numpy as np
import pytest

import cudnnwrap as cw
from benchmarks.networks import resnet
from benchmarks.ours import step_of
from benchmarks.workloads import Workload
from tests.reference import assert_close, sample

ARRAY = sample((4, 3), np.float32)


def test_passes_remove_dead_and_repeated_work_and_fold_constants(cpu):
    table = cw.tensor(np.eye(3, dtype=np.float32))

    @cw.jit
    def function(x):
        cw.sin(x) @ table
        weights = cw.exp(table @ table) * cw.log(cw.full((), np.e) ** 2)
        return cw.tanh(x) @ weights + cw.tanh(x) @ weights

    assert_close(function(ARRAY), 4 * np.tanh(ARRAY) @ np.exp(np.eye(3)))
    fuses = cw.current_handler().cudnn.fused_products
    product = ["matmul: add"] if fuses else ["matmul", "kernel [4, 3]: add"]
    assert function.plan.steps == ["kernel [4, 3]: tanh", *product]


@pytest.mark.parametrize(("trains", "half"), [(True, False), (False, True)])
@pytest.mark.long_on_fake_gpu
def test_a_small_resnet_agrees_with_numpy(make_handler, trains, half):
    workload = Workload(lambda nn: resnet(nn, (2, 1), 1 + trains, 8), (3, 24, 24), 4, 4, trains)

    def results(wrap, half):
        step, batch = wrap(step_of(workload, half)), map(cw.tensor, workload.batch("cpu"))
        batch = list(batch)
        return np.array([step(*batch).numpy() for _ in range(3)], np.float32)

    with cw.Handler("cpu"):
        expected = results(lambda f: f, False)
    with make_handler():
        np.testing.assert_allclose(results(cw.jit, half), expected, atol=0.02 if half else 2e-3)


def test_a_plan_does_not_copy_in_an_argument_that_only_lends_its_layout(cpu):
    w = cw.ones((2, 3, 1, 1))
    gradient = cw.jit(cw.grad(lambda x: cw.conv2d(x, w).sum()))
    assert gradient(sample((2, 3, 4, 4), np.float32)).numpy().mean() == 2
    assert (2, 3, 4, 4) not in [x.shape for x in gradient.plan.program.inputs]
