"""Pausing the garbage collector."""

import gc

from cudnnwrap.base.gc_pause import collector_paused


def test_the_collector_pauses_until_the_last_thread_is_done():
    first, second = collector_paused(), collector_paused()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    paused = not gc.isenabled()
    second.__exit__(None, None, None)
    assert paused and gc.isenabled()
