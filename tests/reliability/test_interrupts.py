"""Ctrl-C at any moment of compiling or running raises KeyboardInterrupt, and work goes on."""

import gc
import os
import random
import signal
import sys

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cpu.llvm import machine
from tests.reliability.children import in_child


def work(size):
    x = cw.tensor(np.ones(size, np.float32))
    return cw.jit(lambda x: (cw.exp(x * 0) + size).sum())(x).item() / size - size


def interrupted_again_and_again(rounds):
    """How often it was interrupted, and the results of the calls that came through."""
    os.environ["CUDNNWRAP_CACHE"] = ""
    machine.machine.cache_clear()  # so that everything is compiled
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda lost: (
        None
    )  # Python drops an interrupt in a weak reference's callback
    moments, interrupts, results = random.Random(0), 0, set()
    with cw.Handler("cpu"):
        for size in range(2, 2 + rounds):
            try:
                signal.setitimer(signal.ITIMER_REAL, 10 ** moments.uniform(-3.5, -1.3))
                results.add(work(size))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
        results |= {work(size) for size in range(2, 2 + rounds, 25)}
    return interrupts, results, gc.isenabled(), sys.getprofile()


@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.long)])
def test_compiling_is_interrupted_at_many_moments(rounds):
    interrupts, *state = in_child(lambda: interrupted_again_and_again(rounds))
    assert interrupts > rounds / 10 and state == [{1}, True, None]
