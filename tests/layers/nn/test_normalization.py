"""Batch norm. tests/parity compares the numbers of all norms with PyTorch's."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.both_ways import both_ways, with_gradient
from tests.reference import sample


@both_ways
def test_one_value_a_channel_raises_and_changes_nothing(h, run):
    norm = layers.BatchNorm2d(3)
    with pytest.raises(ValueError, match="more than one value"):
        run(norm)(np.ones((1, 3, 1, 1), np.float32))
    assert not norm.running_mean.numpy().any() and norm.num_batches_tracked.item() == 0


@both_ways
def test_a_large_mean_does_not_cancel_the_variance(h, run):
    y, gradient = with_gradient(
        run, layers.BatchNorm2d(1), np.reshape([99999, 100001], (2, 1, 1, 1))
    )
    assert y.ravel() == pytest.approx([-1, 1], abs=1e-4) and np.isfinite(gradient).all()


def test_running_statistics_are_never_half(cpu):
    norm = layers.BatchNorm2d(1).astype("bfloat16")
    images = sample((6, 1, 8, 8), np.float32).astype(cw.DataType.BFLOAT16)
    assert (norm.weight.dtype.value, norm.running_var.dtype.value) == ("bfloat16", "float32")
    assert norm(images).dtype is cw.DataType.BFLOAT16
