"""Runs a function in many threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

THREADS = 8


def together(function):
    """`function(number)` in eight threads, which start at once and are switched often."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(number):
        start.wait()
        return function(number)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
