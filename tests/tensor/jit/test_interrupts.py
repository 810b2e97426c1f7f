"""Ctrl-C while jit traces leaves no mode set, no trace hook, and the collector running."""

import gc
import random
import signal
import sys
import time

import pytest

import cudnnwrap as cw
from cudnnwrap.tensor.modes import modes
from tests.reliability.children import in_child


def state():
    ours = modes.tracer, modes.gradients, modes.autocast, modes.transforming
    return repr((*ours, sys.gettrace(), gc.isenabled()))


def states_after_interrupts(rounds):
    """Seen while the traceback lives, as it does at an interactive prompt."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda lost: None  # Python drops an interrupt in a callback
    sys.settrace(None)

    def function(x):
        with cw.no_grad(), cw.autocast():
            pass
        raise LookupError  # before any compiling, so that most moments fall in the trace

    def trace():
        try:
            cw.jit(function)(x)
        except LookupError:
            cw.vjp(lambda x: x, x)

    with cw.Handler("cpu"):
        x, moments, states = cw.ones(2), random.Random(0), []
        trace()
        start = time.thread_time()
        trace()
        duration = time.thread_time() - start
        for _ in range(rounds):
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, duration))
                trace()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                states.append(state())
    return set(states)


@pytest.mark.long
def test_a_trace_is_interrupted_at_many_moments():
    states = in_child(lambda: states_after_interrupts(8000))
    assert states == {"(None, True, None, False, None, True)"}
