"""An epoch whose samples do not fill its last batch."""

import numpy as np
import pytest

import layers


def test_one_sample_left_over_reaches_batch_norm(h):
    images = np.zeros((129, 1, 1, 1), np.uint8)
    images[77] = 129
    data = layers.data.Dataset(images, np.arange(129) % 2, mean=0, std=1 / 255)
    net = layers.Sequential(
        layers.BatchNorm2d(1, momentum=1), layers.Flatten(), layers.Linear(1, 2)
    )
    layers.fit(net, layers.Adam(net.parameters()), data, batch_size=128, progress=False)
    assert net[0].running_mean.item() == pytest.approx(1)
