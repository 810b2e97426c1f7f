"""Forked children, which may be killed or held to limits while the tests go on."""

import multiprocessing
import resource
import warnings
from contextlib import contextmanager
from pathlib import Path

_FORK = multiprocessing.get_context("fork")
_HUNG_SECONDS = 60


@contextmanager
def child_running(function):
    """Runs `function(send)` in a child, gives a `receive`, and kills the child at the end."""
    ours, theirs = _FORK.Pipe()
    child = _FORK.Process(target=function, args=[theirs.send])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads
        child.start()
    theirs.close()

    def receive():
        assert ours.poll(_HUNG_SECONDS), "the child hangs"
        return ours.recv()

    try:
        yield receive
    finally:
        child.kill()
        child.join()
        ours.close()


def in_child(function):
    """The result of `function()`. If it raises, its traceback is printed and the test fails."""
    with child_running(lambda send: send(function())) as receive:
        return receive()


def cap_memory(spare_bytes):
    """From now on, this process can map only so much more."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare_bytes,) * 2)
