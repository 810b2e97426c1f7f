import os

import numpy as np
import pytest
import safetensors.numpy

import cudnnwrap as cw
import layers
from tests.layers.nn.test_layers import state_of
from tests.reference import FLOATS


def network():
    return layers.Sequential(layers.Conv2d(2, 3, 2), layers.BatchNorm2d(3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "run.safetensors"


@pytest.mark.parametrize("dtype", FLOATS)
def test_everything_comes_back(h, path, dtype):
    def objects():
        first, second = network().astype(dtype), network()
        return (
            first,
            layers.Adam(first.parameters(), lr=np.random.rand(), weight_decay=np.random.rand()),
            second,
        )

    saved, loaded, extra = objects(), objects(), {"classes": ["Öl", "猫"], "epoch": 3}
    layers.save(path, *saved, extra=extra)
    assert layers.load(path, *loaded) == extra
    for a, b in zip(saved, loaded):
        for (name, x), y in zip(state_of(a).items(), state_of(b).values()):
            assert (x.dtype, x.tobytes()) == (y.dtype, y.tobytes()), name


def test_other_tools_read_the_first_network_and_it_saves_after_close(h, path):
    net = network()
    h.close()
    layers.save(path, net)
    np.testing.assert_equal(safetensors.numpy.load_file(path), state_of(net))


def test_parts_can_be_left_out_and_a_misfit_changes_nothing(cpu, path):
    net = network()
    layers.save(path, net, layers.Adam(net.parameters()))
    other = layers.Sequential(layers.Conv2d(2, 3, 2), layers.BatchNorm2d(5))
    before = state_of(other)
    with pytest.raises(layers.StateMismatchError, match=r"1.weight has shape \(3,\), not \(5,\)"):
        layers.load(path, other)
    np.testing.assert_equal(state_of(other), before)
    with pytest.raises(ValueError, match="nothing named 'l'"):
        layers.load(path, other, skip=["l"])
    layers.load(path, other, skip=["1"])
    np.testing.assert_array_equal(other[0].weight.numpy(), net[0].weight.numpy())


def test_weights_from_before_batch_norm_had_a_counter_load(cpu):
    net, state = network(), state_of(network())
    del state["1.num_batches_tracked"]
    net.load_state_dict(state)
    np.testing.assert_array_equal(net[0].weight.numpy(), state["0.weight"])


def test_a_good_checkpoint_survives_failed_saves(cpu, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    net = network()
    layers.save(path, net)
    good = path.read_bytes()
    with pytest.raises(TypeError, match="JSON"):
        layers.save(path, net, extra={"net": net})
    with monkeypatch.context() as patch, pytest.raises(layers.CheckpointError, match="No space"):
        patch.setattr(os, "fsync", full_disk)
        layers.save(path, network())
    net[0].bias[1] = np.nan
    with pytest.raises(layers.CheckpointError, match=r"0\.bias is not finite"):
        layers.save(path, net)
    assert path.read_bytes() == good and os.listdir(path.parent) == [path.name]


def test_unreadable_files_are_named(cpu, tmp_path):
    layers.save(tmp_path / "cut", network())
    os.truncate(tmp_path / "cut", 200)
    safetensors.numpy.save_file({}, tmp_path / "future", {"cudnnwrap.format": "99"})
    for name, words in (("absent", "absent"), ("cut", "cut"), ("future", "newer cudnnwrap")):
        with pytest.raises(cw.Error, match=words):
            layers.load(tmp_path / name, network())


def test_frozen_flags_come_back(cpu, path):
    def flags(net):
        return [layer.frozen for layer in net] + [not x.requires_grad for x in net.parameters()]

    net, other = network(), network()
    net[1].freeze()
    net[0].bias.requires_grad = False
    layers.save(path, net, layers.Adam(net.parameters()))
    other[0].freeze()
    layers.load(path, other)
    assert all(flags(other))
    layers.load(path, other, layers.Adam(other.parameters()))
    assert flags(other) == flags(net) and other[1].unfreeze().weight.requires_grad
