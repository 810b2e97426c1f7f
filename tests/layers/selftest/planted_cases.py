"""A table for `doctor --full` in which cases go wrong in each way, between sound ones."""

import ctypes
import os
import resource
import threading

import cudnnwrap as cw
from layers.selftest.case import Case


def sound(t):
    t.check("process", os.getpid() > 0, True)
    t.algorithms.append(f"process {os.getpid()}")


def wrong(t):
    values = t.sample((3, 4))
    values[1, 2] += 0 if t.is_reference else 0.01
    t.check("y", values)


def refuse(*arguments):
    raise cw.LibraryError("CUDA_ERROR_ILLEGAL_ADDRESS", 700)


def sticky(t):
    cw.Handler.sync_device = refuse


def crash(t):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(1, b"the library's last words")
    ctypes.string_at(0)


def hang(t):
    threading.Event().wait()


CASES = [
    Case("first quick slow", sound),
    Case("wrong quick", wrong),
    Case("error quick", refuse),
    Case("second quick", sound),
    Case("sticky quick", lambda t: sticky(t) or sound(t)),
    Case("third quick", sound),
    Case("crash quick", crash),
    Case("hang slow", hang),
    Case("last quick slow", sound),
]
