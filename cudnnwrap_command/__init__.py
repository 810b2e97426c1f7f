"""Starts the `cudnnwrap` command. It stands apart, so that it runs before the slow imports."""

import importlib
import os
import signal
import sys


def main() -> int:
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave)
    command = importlib.import_module("layers.cli")
    signal.signal(signal.SIGINT, usual)
    return int(command.main())


def _leave(*arguments: object) -> None:
    """An exception would not do: an extension that is loading turns it into an ImportError."""
    print("cudnnwrap: interrupted", file=sys.stderr, flush=True)
    os._exit(130)
