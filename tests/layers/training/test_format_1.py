"""Format 1 is released. The file here is `trained(3)` as version 0.1.0 saved it: never renew it."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import cudnnwrap as cw
import layers
from tests.layers.training import format_1_runs as runs

FILE = Path(__file__).with_name("format_1.safetensors")
EXTRA = {"classes": ["Öl", "猫"], "epoch": 3, "best": {"loss": 0.25}}


def wave(*shape):
    return np.sin(np.arange(np.prod(shape)) ** 2).astype(np.float32).reshape(shape)


def objects():
    net = layers.Sequential(
        *(layers.Conv2d(2, 3, 2, bias=False), layers.BatchNorm2d(3), layers.Dropout(0.25)),
        *(layers.Flatten(), layers.Linear(12, 2)),
    )
    trainer = layers.Adam(net.parameters(), weight_decay=0.01)
    return net, trainer, layers.OneCycleLR(trainer, 0.1, total_steps=10)


def step(net, trainer, schedule):
    cw.cross_entropy(net(wave(4, 2, 3, 3)), [0, 1, 1, 0]).backward()
    trainer.step()
    schedule.step()


def trained(steps):
    cw.seed(7)
    net, *_ = all_three = objects()
    for weight in (net[0].weight, net[4].weight, net[4].bias):
        weight.assign(wave(*weight.shape))
    net[4].bias.requires_grad = False
    for _ in range(steps):
        step(*all_three)
    return all_three


def test_it_loads(h):
    net, trainer, schedule = objects()
    assert layers.load(FILE, net, trainer, schedule) == EXTRA
    assert net[0].weight[2, 1, 0].tolist() == pytest.approx([-0.9338078, 0.8074277])
    assert net[1].running_var.tolist() == pytest.approx([1.2208351, 1.2224056, 1.2663949])
    assert net[1].num_batches_tracked.item() == 3 and trainer.lr == pytest.approx(0.09504846)
    mean = trainer.state_dict()["1.exp_avg"]
    assert mean.tolist() == pytest.approx([0.48520023, -0.24070656, 0.10157962])
    assert schedule.state_dict()["OneCycleLR.step"].item() == 3
    assert [x.requires_grad for x in net.parameters()] == [True] * 4 + [False]
    assert cw.random_state()["seed"].item() == 7


def test_training_goes_on_from_it_as_if_unbroken(cpu):
    unbroken, resumed = trained(5), objects()
    layers.load(FILE, *resumed)
    for _ in range(2):
        step(*resumed)
    for ours, theirs in zip(resumed, unbroken):
        for name, expected in theirs.state_dict().items():
            np.testing.assert_allclose(ours.state_dict()[name], expected, 1e-4, 1e-6, err_msg=name)


def test_saving_it_again_only_adds_the_schedules_arguments(cpu, tmp_path):
    def content(path):
        with safetensors.safe_open(path, "np") as file:
            return file.metadata(), safetensors.numpy.load_file(path)

    loaded = objects()
    layers.save(tmp_path / "again", *loaded, extra=layers.load(FILE, *loaded))
    metadata, arrays = content(tmp_path / "again")
    for name in loaded[2]._ARGUMENTS:
        del arrays[f"schedule0/OneCycleLR.{name}"]
    np.testing.assert_equal((metadata, arrays), content(FILE))


@pytest.mark.parametrize("make", [runs.bfloat16, runs.float16])
def test_half_weights_and_schedules_go_on(cpu, make):
    net, trainer, _ = parts = make()
    runs.step(*parts)  # the float32 copies of this step must not outlive the load
    expected = layers.load(runs.path_of(make), *parts)
    for rate in expected["rates"]:
        runs.step(*parts)
        assert trainer.lr == pytest.approx(rate, rel=1e-12)
    # The released code rounded the weight at each step.
    tolerance = 2**-6 if make is runs.bfloat16 else 2**-9
    np.testing.assert_allclose(net.weight.astype(np.float32).numpy(), expected["weight"], tolerance)


def test_a_cosine_with_unrecorded_arguments_does_not_run_away(cpu):
    net, trainer, _ = runs.bfloat16()
    schedule = layers.CosineAnnealingLR(trainer, 50)
    layers.load(runs.path_of(runs.bfloat16), net, trainer, schedule)
    for step in range(runs.STEPS, 101):
        assert trainer.lr == pytest.approx(0.05 + 0.05 * np.cos(np.pi * step / 50))
        schedule.step()
