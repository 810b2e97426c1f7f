"""Schedules. tests/parity compares their numbers with PyTorch's."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.layers.trainers.common import variable, warm_cosine


def test_one_cycle_rises_falls_and_rests(cpu):
    trainer = layers.Adam([cw.Variable(0.0)])
    step, rates = cw.jit(layers.OneCycleLR(trainer, 1.0, epochs=2, steps_per_epoch=5).step), []
    for _ in range(12):
        rates.append(trainer.lr)
        step()
    assert rates[:3] == pytest.approx([0.04, 0.52, 1]) and rates[9:] == pytest.approx([4e-6] * 3)
    assert rates[2:] == sorted(rates[2:], reverse=True)


def test_a_warm_up_before_a_cosine_scales_every_group(cpu):
    trainer = layers.SGD([{"params": variable(1)}, {"params": variable(1), "lr": 6}], lr=3)
    schedule, rates = warm_cosine(trainer), []
    for _ in range(8):
        rates.append([group["lr"] for group in trainer.param_groups])
        schedule.step()
    expected = [1, 2, *(1.5 + 1.5 * np.cos(np.arange(6) * np.pi / 5))]
    np.testing.assert_allclose(rates, np.outer(expected, [1, 2]), atol=1e-12)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w, t: layers.OneCycleLR(layers.Adam([cw.Variable(1.0)]), 0.1), "total_steps"),
        (lambda w, t: layers.StepLR(t, 0), "step_size"),
        (lambda w, t: layers.LinearLR(t, 0), "start_factor"),
        (lambda w, t: layers.CosineAnnealingLR(w, 5), "takes a trainer"),
        (lambda w, t: layers.OneCycleLR(t, [1, 2], 5), "2 rates for 1 groups"),
        (lambda w, t: layers.SequentialLR(t, [layers.LinearLR(t)], [3]), "milestones"),
        (lambda w, t: layers.SequentialLR(t, [layers.LinearLR(layers.SGD([w]))], []), "this train"),
    ],
)
def test_mistakes_are_named(cpu, mistake, message):
    w = variable(1, 2)
    with pytest.raises(cw.Error, match=message):
        mistake(w, layers.Adam([w]))
