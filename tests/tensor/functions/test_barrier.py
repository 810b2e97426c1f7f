"""`fusion_barrier`."""

import numpy as np

import cudnnwrap as cw


def test_it_splits_a_kernel_and_changes_no_value(cpu):
    def squares(x):
        return (cw.fusion_barrier(x + 1) ** 2).sum()

    x, jitted = cw.tensor([[1.0, 2.0], [3.0, 4.0]]), cw.jit(squares)
    assert jitted(x).item() == squares(x).item() == 54 and len(jitted.plan.steps) == 2
    np.testing.assert_array_equal(cw.vmap(cw.grad(squares))(x).numpy(), [[4, 6], [8, 10]])
