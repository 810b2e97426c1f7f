"""The fake cuRAND."""

import numpy as np
import pytest

from tests.fake_gpu.tests.raw import Failed

PHILOX = 161


@pytest.fixture
def generator(raw):
    generator = raw.create("curandCreateGenerator", PHILOX)
    raw.curandSetStream(generator, int(raw.stream))
    raw.curandSetPseudoRandomGeneratorSeed(generator, 1)
    return generator


def test_numbers_arrive_in_stream_order(raw, generator):
    x = raw.empty(8000)
    raw.curandGenerateNormalDouble(generator, x, 1000, 5.0, 2.0)
    assert np.isnan(raw.download(x, 1000, np.float64, stream=raw.cuStreamCreate(1))).all()
    numbers = raw.download(x, 1000, np.float64)
    np.testing.assert_allclose([numbers.mean(), numbers.std()], [5, 2], atol=0.2)


def test_the_offset_freezes_at_capture(raw, generator):
    x = raw.empty(32)
    raw.capture()
    raw.curandGenerateUniform(generator, x, 8)
    graph, draws = raw.instantiate(), []
    for _ in range(2):
        raw.cuGraphLaunch(graph, raw.stream)
        draws.append(raw.download(x, 8))
    raw.curandGenerateUniform(generator, x, 8)
    assert (draws[0] == draws[1]).all()
    assert (draws[0] != raw.download(x, 8)).all()


@pytest.mark.parametrize(("count", "text"), [(7, "an odd count"), (10, "out of bounds")])
def test_wrong_counts(raw, generator, count, text):
    with pytest.raises(Failed):
        raw.curandGenerateNormal(generator, raw.empty(32), count, 0.0, 1.0)
    raw.caught(text)
