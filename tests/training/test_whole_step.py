"""The whole training step on each device, against the NumPy backend's plain float64."""

import functools

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.reference import sample


def train(dtype, wrap, steps=4, state=None):
    cw.seed(5)
    net = layers.models.cnn((1, 12, 12), dropout=0.25).astype(dtype)
    net.load_state_dict(state or net.state_dict())
    start = {name: x.numpy() for name, x in net.state_dict().items()}
    trainer = layers.Adam(net.parameters(), eps=1e-3)  # or noise in a zero gradient is a full step
    schedule = layers.OneCycleLR(trainer, 1e-3, total_steps=10)

    @wrap
    def step(images, labels):
        loss = cw.cross_entropy(net(images), labels)
        loss.backward()
        trainer.step()
        schedule.step()
        return loss

    losses = [step(sample((16, 1, 12, 12), dtype, n), np.arange(16) % 10) for n in range(steps)]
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


def test_deterministic_reruns_have_the_same_bits(make_handler):
    ends = []
    for _ in range(2):
        with make_handler(deterministic=True):
            ends.append(train(np.float32, cw.jit, steps=2)[2])
    np.testing.assert_equal(*ends)


def test_a_step_is_one_graph_launch(standin):
    with cw.Handler("cuda"), cw.autocast():
        step = train(np.float32, cw.jit)[-1]
        batch = cw.tensor(np.ones((16, 1, 12, 12), np.float32)), cw.tensor(np.arange(16) % 10)
        step(*batch)
        standin.calls.clear()
        step(*batch)
        del standin.calls["cuCtxSetCurrent"]
        assert standin.calls == {"cuGraphLaunch": 1, "cuMemcpyAsync": 3}  # two in, the loss out
