"""A load takes what it should, says what it left, or changes nothing. Tied weights count once."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.numpy

import cudnnwrap as cw
import layers
from tests.both_ways import both_ways
from tests.layers.nn.test_layers import state_of


class Tied(layers.Layer):
    def __init__(self):
        self.embedding, self.head = layers.Embedding(5, 3), layers.Linear(3, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.constant = cw.Variable(np.ones(1, np.float32), requires_grad=False)

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


@both_ways
def test_a_tied_head_trains_once_it_is_unfrozen(cpu, run):
    net = Tied()
    net.freeze().head.unfreeze()
    trainer, before = layers.SGD(net.parameters(), lr=0.1), net.head.weight.numpy()

    def step(tokens):
        cw.cross_entropy(net(tokens), tokens).backward()
        trainer.step()

    run(step)(np.arange(5))
    assert not np.array_equal(net.head.weight.numpy(), before)


@pytest.mark.parametrize(
    "carry",
    [
        lambda net: net,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.astype("d"),
    ],
    ids=["same", "copied", "pickled", "cast"],
)
def test_the_latest_freeze_or_unfreeze_counts(cpu, carry):
    net = Tied()
    net.embedding.freeze()
    net = carry(net)
    assert not net.head.weight.requires_grad
    net.head.unfreeze()
    assert net.embedding.weight.requires_grad
    assert not net.freeze().unfreeze().constant.requires_grad


def test_a_tied_weight_that_was_frozen_can_be_unfrozen_after_a_load(cpu, tmp_path):
    saved, loaded = Tied(), Tied()
    saved.embedding.freeze()
    loaded.head.freeze()
    layers.save(tmp_path / "run", saved, layers.SGD(saved.parameters()))
    layers.load(tmp_path / "run", loaded, layers.SGD(loaded.parameters()))
    assert not loaded.head.weight.requires_grad
    assert loaded.unfreeze().head.weight.requires_grad


def test_a_tied_weight_that_trained_is_not_frozen_by_a_load(cpu, tmp_path):
    saved, loaded = Tied(), Tied()
    saved.freeze().head.unfreeze()
    layers.save(tmp_path / "run", saved)
    layers.load(tmp_path / "run", loaded)
    assert loaded.embedding.frozen and loaded.head.weight.requires_grad


@pytest.mark.parametrize("name", ["embedding.weight", "head.weight"])
def test_a_file_may_store_a_tied_weight_once(cpu, tmp_path, name):
    net, weight = Tied(), np.full((5, 3), 7, np.float32)
    safetensors.numpy.save_file({name: weight, "constant": weight[0, :1]}, tmp_path / "file")
    layers.load(tmp_path / "file", net)
    assert (net.head.weight.numpy() == 7).all() and net.head.weight is net.embedding.weight


def test_a_lenient_load_says_what_it_left(cpu):
    net = layers.Linear(2, 1)
    keys = net.load_state_dict({"bias": [3], "scale": 1}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["weight"], ["scale"])
    assert net.bias.item() == 3 and net.load_state_dict(net.state_dict()) == ([], [])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: {f"module.{k}": v for k, v in s.items()}, "no name matches: it has module.con"),
        (lambda s: {}, "no name matches: it has none"),
        (lambda s: {k: v.astype(np.int8) for k, v in s.items()}, "holds int8, not floats"),
        (lambda s: {k: cw.tensor(v > 0) for k, v in s.items()}, "holds bool, not floats"),
        (lambda s: {k: v.astype(float) * 1e300 for k, v in s.items()}, "too large for float32"),
        (lambda s: s | {"head.weight": s["head.weight"] + 1}, "are tied, and their values differ"),
    ],
)
def test_a_load_of_nothing_or_of_garbage_is_refused(cpu, change, words):
    net = Tied()
    before = state_of(net)
    with pytest.raises(cw.ArgumentError, match=words):
        net.load_state_dict(change(state_of(Tied())), strict=False)
    np.testing.assert_equal(state_of(net), before)


def test_an_int8_file_is_refused(cpu, tmp_path):
    safetensors.numpy.save_file({"weight": np.ones((1, 2), np.int8)}, tmp_path / "file")
    with pytest.raises(cw.ArgumentError, match="weight holds int8"):
        layers.load(tmp_path / "file", layers.Linear(2, 1, bias=False))


def test_every_type_is_saved_as_the_safetensors_library_reads_it(cpu, tmp_path):
    net = layers.Layer()
    values = np.arange(24).reshape(1, 2, 3, 4) % 5
    for dtype in list(cw.DataType)[:-1]:
        net.register_buffer(str(dtype), values.astype(dtype))
    net.register_buffer('näme "x"', np.float32(3))
    net.register_buffer("empty", np.zeros((0, 2), np.float32))
    layers.save(tmp_path / "file", net)
    read = safetensors.numpy.load_file(tmp_path / "file")
    for name, array in state_of(net).items():
        np.testing.assert_array_equal(read[name], array, strict=True)
    net.register_buffer("wide", np.ones(1, np.complex128))
    with pytest.raises(cw.ArgumentTypeError, match="cannot hold wide, of complex128"):
        layers.save(tmp_path / "file", net)


@both_ways
def test_strided_arrays_are_read_loaded_and_saved_by_value(h, run, tmp_path):
    whole, double = np.arange(6, dtype=np.float32).reshape(2, 3), run(lambda x: cw.tensor(x) * 2)
    for array in (whole[::-1, ::-1], np.asfortranarray(whole), np.broadcast_to(whole[0], (2, 3))):
        np.testing.assert_array_equal(double(array).numpy(), array * 2)
        saved, loaded = layers.Linear(3, 2, bias=False), layers.Linear(3, 2, bias=False)
        saved.load_state_dict({"weight": array})
        layers.save(tmp_path / "net", saved)
        layers.load(tmp_path / "net", loaded)
        np.testing.assert_array_equal(loaded.weight.numpy(), array)
