"""Initial weights."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers

pytestmark = pytest.mark.usefixtures("cpu")


def test_initial_weights_follow_the_seed_and_the_fan_in():
    def weights(seed):
        cw.seed(seed)
        return layers.Conv2d(4, 64, 5).weight.numpy()

    assert 0.099 < np.abs(weights(1)).max() <= 0.1
    assert np.array_equal(weights(1), weights(1)) and not np.array_equal(weights(1), weights(2))


@pytest.mark.parametrize(
    ("fill", "variance"),
    [
        (layers.init.kaiming_normal_, 2 / 90),
        (lambda w: layers.init.kaiming_uniform_(w, a=1, mode="fan_out"), 1 / 1800),
        (layers.init.xavier_normal_, 2 / 1890),
        (lambda w: layers.init.xavier_uniform_(w, gain=2), 8 / 1890),
    ],
)
def test_initialisers(cpu, fill, variance):
    weight = layers.Conv2d(10, 200, 3).weight
    assert fill(weight) is weight and (weight.numpy() ** 2).mean() == pytest.approx(variance, 0.05)
