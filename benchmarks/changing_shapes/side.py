"""One side, in a process of its own: `side SIDE NETWORK DEVICE COUNT` prints its passes as JSON."""

import importlib
import json
import math
import os
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.changing_shapes.networks import NETWORKS, Network, Size, Training
from benchmarks.side import ANSWER

WARM_UP_SIZES = 5
_SAMPLED_SIZES = 5
_REPEATS = 30
"""The steps at each sampled size. The later half of them is timed."""


class Pass(NamedTuple):
    """Training steps on a sequence of sizes."""

    seconds: list[float]
    losses: list[float]
    compiles: int
    peak_bytes: int


def _compiles() -> int:
    """Each compile leaves one file in the cache, beside the choices of timed algorithms."""
    entries = Path(os.environ["CUDNNWRAP_CACHE"]).glob("*/*")
    return sum(path.parent.name != "choices" for path in entries)


def _training(side: str, network: Network, device: str) -> Training:
    """A new network and trainer. Only the side's own library is imported."""
    module = "pytorch" if side == "pytorch" else "ours"
    make = importlib.import_module(f"benchmarks.changing_shapes.{module}").make
    training: Training = make(network, side, device)
    return training


def _train(training: Training, network: Network, sizes: list[Size], device: str) -> Pass:
    seconds, losses, compiles_before = [], [], _compiles()
    for size in sizes:
        batch = [training.upload(x) for x in network.batch(np.random.default_rng(size), size)]
        training.sync()
        started = time.perf_counter()
        loss = training.step(*batch)
        training.sync()
        seconds.append(time.perf_counter() - started)
        losses.append(loss.item())
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak_bytes = resident if device == "cpu" else training.peak_bytes()
    return Pass(seconds, losses, _compiles() - compiles_before, peak_bytes)


def _repeated(network: Network, sizes: list[Size], device: str) -> Pass:
    """The jitted step on a sample of the sizes, each with a function that sees no other size.

    They are the middles of equal parts of the sorted sizes, so their mean stands for that of all.
    """
    ordered, seconds = sorted(sizes, key=math.prod), []
    for part in range(_SAMPLED_SIZES):
        size = ordered[int((part + 0.5) * len(sizes) / _SAMPLED_SIZES)]
        last = _train(_training("jit", network, device), network, [size] * _REPEATS, device)
        seconds.append(statistics.median(last.seconds[_REPEATS // 2 :]))
    return Pass(seconds, [], 0, last.peak_bytes)


def passes(side: str, network: Network, device: str, count: int) -> list[Pass]:
    """The steps on the first few sizes, then on the rest, and for "jit" on all of them again.

    The side "repeated" has only one pass, with one time for each size of its sample.
    """
    sizes = network.sizes(count)
    if side == "repeated":
        return [_repeated(network, sizes, device)]
    training = _training(side, network, device)
    sequences = [sizes[:WARM_UP_SIZES], sizes[WARM_UP_SIZES:]]
    if side == "jit":
        sequences.append(sizes)
    return [_train(training, network, sequence, device) for sequence in sequences]


if __name__ == "__main__":
    side, name, device, count = sys.argv[1:]
    print(ANSWER + json.dumps(passes(side, NETWORKS[name], device, int(count))))
