"""Starts the `cudnnwrap` command. As a package of its own, it runs before the slow imports."""

import importlib
import os
import signal
import sys


def main() -> int:
    """Import and run the command, with no traceback if Ctrl-C comes during the imports."""
    previous = signal.getsignal(signal.SIGINT)
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_at_once)
    command = importlib.import_module("layers.cli")
    signal.signal(signal.SIGINT, previous)
    return int(command.main())


def _exit_at_once(*arguments: object) -> None:
    """Exit without an exception, which a loading extension would turn into an ImportError."""
    print("cudnnwrap: interrupted", file=sys.stderr, flush=True)
    os._exit(130)
