"""The whole training step on each device, against plain calls in float64 on the CPU."""

import functools

import numpy as np
import pytest

import cudnnwrap as cw
from layers.selftest.cases import training
from tests.reference import sample


def train(dtype, wrap, steps=4, state=None):
    cw.seed(5)
    net, trainer = training.cnn(dtype)
    net.load_state_dict(state or net.state_dict())
    start = {name: x.numpy() for name, x in net.state_dict().items()}
    step = wrap(training.training_step(net, trainer))
    losses = [step(sample(training.BATCH, dtype, n), np.arange(16) % 10) for n in range(steps)]
    end = {name: x.numpy() for name, x in net.state_dict().items()}
    return start, [loss.item() for loss in losses], end, step


@functools.cache
def expected():
    with cw.Handler("cpu"):
        return train(np.float64, lambda function: function)[:3]


@pytest.mark.parametrize(
    ("dtype", "autocast", "tolerance"),
    [(np.float64, None, 1e-9), (np.float32, None, 1e-3), (np.float32, cw.DataType.BFLOAT16, 0.25)],
)
def test_the_replayed_step_agrees(h, dtype, autocast, tolerance):
    start, losses, end = expected()
    with cw.autocast(autocast):
        _, our_losses, our_end, _ = train(dtype, cw.jit, state=start)
    assert our_losses == pytest.approx(losses, rel=tolerance / 10)
    for name, values in end.items():
        moved = np.linalg.norm(values - start[name])
        assert np.linalg.norm(our_end[name] - values) < tolerance * moved, name


def test_a_step_is_one_graph_launch(fake_gpu):
    with cw.Handler("cuda"), cw.autocast():
        step = train(np.float32, cw.jit)[-1]
        batch = cw.tensor(np.ones(training.BATCH, np.float32)), cw.tensor(np.arange(16) % 10)
        step(*batch)
        fake_gpu.calls.clear()
        step(*batch)
        del fake_gpu.calls["cuCtxSetCurrent"]
        assert fake_gpu.calls == {"cuGraphLaunch": 1, "cuMemcpyAsync": 3}  # two in, the loss out
