"""What the tests of trainers and of schedules share."""

import numpy as np

import cudnnwrap as cw
import layers


def variable(*values, dtype=np.float32):
    return cw.Variable(np.array(values, dtype))


def warm_cosine(trainer):
    phases = [layers.LinearLR(trainer, total_iters=2), layers.CosineAnnealingLR(trainer, 5)]
    return layers.SequentialLR(trainer, phases, [2])
