"""Runs whose checkpoints version 0.1.0 wrote, with `save_all`. Never renew those files."""

from pathlib import Path

import numpy as np

import cudnnwrap as cw
import layers

STEPS = 51


def bfloat16():
    net = layers.Linear(3, 2).astype(cw.DataType.BFLOAT16)
    trainer = layers.AdamW(net.parameters(), lr=0.1)
    return net, trainer, layers.CosineAnnealingLR(trainer, 100)


def float16():
    net = layers.Linear(3, 2).astype(cw.DataType.FLOAT16)
    trainer = layers.SGD(net.parameters(), lr=0.1, momentum=0.5)
    phases = [layers.LinearLR(trainer, total_iters=5), layers.StepLR(trainer, 8, 0.5)]
    return net, trainer, layers.SequentialLR(trainer, phases, [5])


def path_of(make):
    return Path(__file__).with_name(f"format_1_{make.__name__}.safetensors")


def step(net, trainer, schedule):
    x = np.eye(3, dtype=net.weight.dtype.dtype)
    trainer.backward(cw.cross_entropy(net(x), [0, 1, 1]))
    trainer.step()
    schedule.step()


def save_all():
    """Each file's `extra` holds the rates of the next steps, and the weight after them."""
    for make in (bfloat16, float16):
        cw.seed(0)
        net, trainer, _ = parts = make()
        for _ in range(STEPS):
            step(*parts)
        if make is float16:
            trainer.lr *= 3  # a rate that is set by hand must outlive resuming
        saved, rates = [part.state_dict() for part in parts], []
        for _ in range(4):
            step(*parts)
            rates.append(trainer.lr)
        extra = {"rates": rates, "weight": net.weight.astype(np.float32).tolist()}
        for part, state in zip(parts, saved):
            part.load_state_dict(state)
        layers.save(path_of(make), *parts, extra=extra)
