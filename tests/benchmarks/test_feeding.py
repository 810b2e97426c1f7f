import pytest

from benchmarks import feeding
from layers import Flatten, Linear, Sequential


def network():
    return Sequential(Flatten(), Linear(64, 10))


@pytest.mark.long
def test_the_host_cost_counts_the_calls_of_a_step(fake_gpu):
    data = feeding._pictures(400, (1, 8, 8))
    kept, uploaded = (feeding.host_cost(network, data, 2, 1, stays) for stays in (True, False))
    assert 2 <= kept.driver_calls < 3 and 8 <= uploaded.driver_calls < 9
    assert 0 < kept.serial <= kept.elapsed * 1.1 and not fake_gpu.executed["graph"]


@pytest.mark.long
def test_fit_is_timed_beside_the_bare_step(cpu):
    assert min(feeding.fit_and_bare("cnn", steps=2, epochs=1, stays=True)) > 0
