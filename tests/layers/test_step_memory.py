"""Training steps free their memory without the garbage collector."""

import gc

import numpy as np

import layers
from tests.both_ways import both_ways
from tests.steps import training_step


@both_ways
def test_memory_in_use_stays_constant(h, run):
    net = layers.Sequential(layers.Linear(4, 8), layers.ReLU(), layers.Linear(8, 3))
    step, in_use = run(training_step(net, layers.Adam(net.parameters()))), []
    gc.disable()
    try:
        for _ in range(100):
            step(np.ones((2, 4), np.float32), np.array([0, 2]))
            in_use.append(h.memory_stats().in_use)
    finally:
        gc.enable()
    assert len(set(in_use[2:])) == 1
