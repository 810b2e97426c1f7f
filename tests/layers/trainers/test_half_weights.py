"""The float32 copies that trainers keep of float16 and bfloat16 weights."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.both_ways import both_ways

BFLOAT16, FLOAT16, FLOAT32 = cw.DataType.BFLOAT16, cw.DataType.FLOAT16, cw.DataType.FLOAT32


class Run:
    """One weight of 1, whose gradient is always 1."""

    def __init__(self, dtype, wrap, mode=cw.TrainMode.SGD, lr=1e-4, **options):
        self.net = layers.Linear(1, 1, bias=False).astype(dtype)
        self.weight = self.net.weight.assign(1)
        self.trainer = layers.trainer(mode, [self.weight], lr=lr, **options)
        self.step = wrap(self.learn)

    def learn(self):
        self.trainer.backward(self.weight.sum())
        self.trainer.step()

    def train(self, steps):
        for _ in range(steps):
            self.step()
        return self.weight.item()

    def master(self):
        return self.trainer.state_dict()["0.master"].item()


@both_ways
def test_small_updates_add_up(h, run):
    assert Run(BFLOAT16, run, cw.TrainMode.ADAM, 1e-3).train(200) == pytest.approx(0.8, abs=2**-9)


@pytest.mark.parametrize("mode", cw.TrainMode)
@pytest.mark.parametrize("dtype", [FLOAT16, pytest.param(BFLOAT16, marks=pytest.mark.long)])
def test_the_copy_moves_as_a_float32_weight(cpu, mode, dtype):
    options = {"weight_decay": 0.1, "accumulate": 2, "project": lambda w: w * 0.9999}
    half, full = (Run(each, cw.jit, mode, **options) for each in (dtype, FLOAT32))
    rounded, expected = half.train(12), full.train(12)
    assert half.master() == pytest.approx(expected, rel=1e-6) and expected < 0.9995
    assert rounded == dtype.dtype.type(expected)
    assert "0.master" not in full.trainer.state_dict()


@both_ways
def test_the_copy_follows_writes_to_the_weight(cpu, run):
    half = Run(FLOAT16, run)
    for value, write in [
        (2, half.weight.assign),
        (3, lambda x: half.net.load_state_dict({"weight": np.float32([[x]])})),
        (0, lambda x: half.weight.__setitem__((0, 0), x)),
    ]:
        half.train(2)
        write(value)
        half.train(1)
        assert half.master() == pytest.approx(value - 1e-4, rel=1e-6)


def test_the_copy_is_saved_and_other_types_load_too(cpu, tmp_path):
    first, second, full = (Run(dtype, cw.jit) for dtype in (BFLOAT16, BFLOAT16, FLOAT32))
    assert first.train(7) == 1
    layers.save(tmp_path / "half", first.net, first.trainer)
    for each in (second, full):
        layers.load(tmp_path / "half", each.net, each.trainer)
    assert (second.train(30), second.master()) == (first.train(30), first.master())
    layers.save(tmp_path / "full", full.net, full.trainer)
    layers.load(tmp_path / "full", first.net, first.trainer)
    assert first.train(1) == 1 and first.master() == pytest.approx(1 - 1e-4)


@both_ways
def test_the_loss_is_scaled_after_the_autocast_block_too(cpu, run):
    w = cw.Variable(np.ones((1, 1), np.float32))
    trainer = layers.SGD([w], lr=1e8)

    def step(x):
        with cw.autocast(cw.DataType.FLOAT16):
            loss = cw.linear(x, w).astype(np.float32).sum() * 1e-8  # which is 0 in float16
        trainer.backward(loss)
        trainer.step()

    run(step)(cw.ones((1, 1)))
    assert w.item() == pytest.approx(0, abs=1e-3)
    assert not (w * cw.ones(1, np.float16)).sum().has_gradient_through(cw.DataType.FLOAT16)


@both_ways
def test_adam_stays_finite_on_tiny_and_zero_gradients(h, run):
    w = cw.Variable(np.ones(1, np.float16))
    step = run(layers.Adam([w]).step)
    for gradient in (0.001, 0):
        w.grad = [gradient]
        step()
    assert 0.99 < w.item() < 1
