"""Losses of masked logits, of labels out of range and of mismatched shapes."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.both_ways import both_ways, with_gradient
from tests.steps import training_step


@both_ways
def test_a_logit_of_minus_infinity_is_masked(h, run):
    loss, gradient = with_gradient(run, lambda x: cw.cross_entropy(x, [0]), [[0, -np.inf, 0]])
    assert loss == pytest.approx(np.log(2)) and gradient[0] == pytest.approx([-0.5, 0, 0.5])


@both_ways
@pytest.mark.parametrize("bad", [3, -1])
def test_a_label_out_of_range_raises_and_changes_no_weight(h, run, bad):
    net, x = layers.Linear(2, 3), np.ones((2, 2), np.float32)
    step, before = run(training_step(net, layers.Adam(net.parameters()))), net.weight.numpy()
    for _ in range(2):
        with pytest.raises(IndexError, match=f"label {bad} is out of range for 3 classes"):
            step(x, np.array([0, bad]))
        with pytest.raises(IndexError, match=f"label {bad} "):
            step(x, cw.tensor([0, bad])).item()
    np.testing.assert_array_equal(net.weight.numpy(), before)
    assert np.isfinite(step(x, cw.tensor([0, 2])).item())
    assert (net.weight.numpy() != before).all()


@both_ways
def test_a_bad_label_leaves_no_gradient_to_step_on(h, run):
    w = cw.Variable(np.zeros((1, 3), np.float32))

    @run
    def learn(labels):
        loss = cw.cross_entropy(w, labels)
        loss.backward()
        return loss

    with pytest.raises(IndexError, match="label 3"):
        learn(cw.tensor([3])).item()
    layers.Adam([w]).step()
    assert not w.numpy().any()


@both_ways
def test_a_target_of_another_shape_is_not_broadcast(h, run):
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(2,\)"):
        run(cw.mse_loss)(np.ones((2, 1)), np.ones(2))
