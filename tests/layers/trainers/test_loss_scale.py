"""Dynamic loss scaling."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.both_ways import both_ways
from tests.layers.trainers.common import variable


@both_ways
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_loss_scaling_saves_small_gradients(h, run, dtype):
    def learn(**options):
        w = variable([1], dtype=dtype)
        trainer = layers.SGD([w], lr=2.0**26, **options)

        def step():
            with cw.autocast(cw.DataType.FLOAT16 if dtype is np.float32 else None):
                trainer.backward((w @ np.ones((1, 1), dtype)).astype(np.float32) * 2.0**-27)
            trainer.step()

        run(step)()
        return w.item()

    assert (learn(), learn(loss_scaling=False)) == (0.5, 1)


@both_ways
def test_scaled_and_plain_gradients_mix(cpu, run):
    w = variable(8, dtype=np.float16)
    trainer = layers.SGD([w], lr=1)
    run(lambda: ((w * 1).backward(), trainer.backward(w * 0.5), (w * 0.25).backward()))()
    assert w.grad.item() == 1.75
    run(trainer.step)()
    run(lambda: ((w * 1).backward(), trainer.step()))()
    assert w.item() == 5.25


@both_ways
@pytest.mark.parametrize("batches", [1, 2])
def test_an_overflow_skips_the_step(h, run, batches):
    w = variable([4, 4], dtype=np.float16)
    trainer = layers.AdamW([w], lr=0.5, accumulate=batches, project=lambda x: x - 1)
    backward, step = run(lambda: trainer.backward((w * 3).sum())), run(trainer.step)
    before = {name: x.numpy() for name, x in trainer.variables().items()}
    backward(), step()
    changed = {name for name, x in trainer.variables().items() if (x.numpy() != before[name]).any()}
    assert changed == {"loss_scale.scale", "loss_scale.skipped"} and (w.numpy() == 4).all()
    for _ in range(batches):
        backward(), step()
    assert w.numpy()[0] == pytest.approx([2.48] * 2, abs=0.002)
    assert (trainer.loss_scale.scale.item(), trainer.loss_scale.skipped.item()) == (2**14, 1)


def test_the_loss_scale_grows(cpu):
    w = variable(1)
    trainer, scales = layers.SGD([w], loss_scaling=True), []
    trainer.load_state_dict({"loss_scale.good_steps": 1998}, strict=False)
    for _ in range(3):
        trainer.backward(w * 1), trainer.step()
        scales.append(trainer.loss_scale.scale.item())
    assert scales == [2**15, 2**16, 2**16]
