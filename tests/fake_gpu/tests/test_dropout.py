"""The fake cuDNN's dropout."""

from ctypes import c_size_t

import numpy as np
import pytest

from tests.fake_gpu.tests.legacy import Plain, refused
from tests.fake_gpu.tests.raw import Failed


class Dropout(Plain):
    def __init__(self, raw):
        super().__init__(raw)
        self.x, self.y = self.tensor(np.full((1, 1000, 1, 1), 3.0)), self.blank((1, 1000, 1, 1))
        self.states_size, self.reserve_size = c_size_t(), c_size_t()
        raw.cudnnDropoutGetStatesSize(self.handle, self.states_size)
        raw.cudnnDropoutGetReserveSpaceSize(self.x.descriptor, self.reserve_size)
        self.states = raw.empty(self.states_size.value)
        self.reserve = raw.empty(self.reserve_size.value)
        self.descriptor = raw.create("cudnnCreateDropoutDescriptor")

    def describe(self, verb="Set", seed=1):
        describe = getattr(self.raw, f"cudnn{verb}DropoutDescriptor")
        describe(self.descriptor, self.handle, 0.25, self.states, self.states_size, seed)
        return self

    def enqueue(self, direction="Forward"):
        space = self.reserve, self.reserve_size
        self.call(f"Dropout{direction}", self.descriptor, self.x, self.y, *space)
        return self.y


def test_the_gradient_takes_the_same_mask(raw):
    dropout = Dropout(raw).describe()
    y = dropout.enqueue().get()
    assert set(y.ravel()) == {0, 4}
    assert 200 < (y == 0).sum() < 300
    assert (dropout.enqueue("Backward").get() == y).all()
    raw.cuMemsetD8Async(dropout.reserve, 0, dropout.reserve_size.value, raw.stream)
    assert not dropout.enqueue("Backward").get().any()


def test_setting_starts_again_and_restoring_goes_on(raw):
    dropout = Dropout(raw)
    first, second = dropout.describe().enqueue().get(), dropout.enqueue().get()
    assert (first != second).any()
    assert (dropout.describe().enqueue().get() == first).all()
    assert (dropout.describe("Restore").enqueue().get() == second).all()
    assert (dropout.describe(seed=2**64 - 1).enqueue().get() != first).any()


def test_each_replay_draws_a_fresh_mask(raw):
    dropout = Dropout(raw).describe()
    raw.capture()
    dropout.enqueue()
    graph, masks = raw.instantiate(), []
    for _ in range(2):
        raw.cuGraphLaunch(graph, raw.stream)
        masks.append(dropout.y.get())
    assert (masks[0] != masks[1]).any()


@pytest.mark.parametrize("verb", ["Set", "Restore"])
def test_states_that_are_not_initialized_in_time(raw, verb):
    dropout = Dropout(raw)
    raw.cudnnSetStream(dropout.handle, int(raw.cuStreamCreate(1)))
    dropout.describe(verb)
    raw.cudnnSetStream(dropout.handle, int(raw.stream))
    with pytest.raises(Failed):
        dropout.enqueue().get()
    raw.caught("never initialized")


def test_too_little_room(raw):
    dropout = Dropout(raw).describe()
    dropout.reserve_size.value -= 1
    refused(raw, "the reserve has", dropout.enqueue)
    dropout.states_size.value -= 1
    refused(raw, "the states have", dropout.describe)
