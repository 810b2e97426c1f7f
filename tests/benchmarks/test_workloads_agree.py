"""The benchmarks' workloads at a reduced size: jitted on each device, and plain on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

import cudnnwrap as cw
from benchmarks.ours import step_of
from benchmarks.workloads import WORKLOADS, Workload, resnet, vgg

REDUCED = {name: replace(WORKLOADS[name], cpu_batch=4) for name in ("tiny", "mlp", "cnn")} | {
    "vgg": Workload(lambda nn: vgg(nn, 4), (3, 32, 32), 4, 4),
    "resnet50": Workload(lambda nn: resnet(nn, (2, 1), 4, 4), (3, 24, 24), 4, 4),
    "resnet18-infer": Workload(lambda nn: resnet(nn, (2, 1), 1, 8), (3, 24, 24), 1, 1, False),
}


@pytest.mark.long
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", WORKLOADS)
def test_three_steps_agree(make_handler, name, half):
    def results(wrap, half):
        step, batch = wrap(step_of(REDUCED[name], half)), REDUCED[name].batch("cpu")
        return np.array([step(*map(cw.tensor, batch)).numpy() for _ in range(3)], np.float32)

    with cw.Handler("cpu"):
        expected = results(lambda f: f, False)
    with make_handler():
        tolerance = (0.03 if half else 1e-3) * np.abs(expected).max()
        np.testing.assert_allclose(results(cw.jit, half), expected, atol=tolerance)
