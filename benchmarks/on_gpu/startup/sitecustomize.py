"""Lets the supervisor ask for tracebacks. Every Python under a part imports this as it starts."""

import faulthandler
import importlib.machinery
import importlib.util
import os
import signal
import sys

if output := os.environ.get("ON_GPU_OUTPUT"):
    # Not to stderr, which in a grandchild may be a pipe that nobody will read. SIGURG does nothing
    # to the programs that are not Python.
    faulthandler.register(signal.SIGURG, os.open(output, os.O_WRONLY | os.O_APPEND))

# Python imports only the first module of this name, so run the one that this hides.
_later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
if (_hidden := importlib.machinery.PathFinder.find_spec(__name__, _later)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
