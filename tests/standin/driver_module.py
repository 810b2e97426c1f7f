"""Gives the stand-in's driver the calling convention of `cuda.bindings.driver`."""

import contextlib
import ctypes
import functools
import importlib

import numpy as np

from tests.standin.driver import Driver
from tests.standin.ledger import Ledger, Result

_accepted = set()


class DriverModule:
    """Functions are the stand-in's; enums and handle classes are the real module's."""

    def __init__(self, ledger: Ledger, driver: Driver) -> None:
        self._real = importlib.import_module("cuda.bindings.driver")
        self._ledger, self._driver = ledger, driver

    def __getattr__(self, name: str):
        real = getattr(self._real, name)
        if not (name.startswith("cu") and name[2].isupper()):
            return real
        if not hasattr(self._driver, name):
            raise NotImplementedError(f"the stand-in has no {name}")
        return functools.partial(self._call, name)

    def _call(self, name: str, *arguments: object) -> tuple:
        try:
            _try_real_conversion(getattr(self._real, name), arguments)
        except (TypeError, OverflowError) as error:
            self._ledger.violations.append(f"{name}: cuda.bindings refuses the arguments: {error}")
            raise
        function = getattr(self._driver, name)

        def body():
            self._driver.check_ready(function.needs)
            return function(*map(_integer, arguments))

        failure = Result.OUT_OF_MEMORY if "Alloc" in name else Result.UNKNOWN
        status, value = self._ledger.call(name, body, failure)
        if name == "cuStreamEndCapture" and status == failure:
            self._driver.lose_capture(_integer(arguments[0]))
        if status:
            return self._real.CUresult(int(status)), *[None] * len(function.results)
        values = value if len(function.results) > 1 else [value]
        types = (getattr(self._real, t) if isinstance(t, str) else t for t in function.results)
        return self._real.CUresult(0), *(kind(value) for kind, value in zip(types, values))


def _integer(argument: object) -> int:
    """An argument as C sees it: a buffer is its address."""
    if isinstance(argument, bytes | bytearray | memoryview | ctypes.Array):
        argument = np.frombuffer(argument, np.uint8)
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, ctypes.c_void_p):
        argument = argument.value
    return 0 if argument is None else int(argument)


def _try_real_conversion(function, arguments: tuple) -> None:
    """The real function converts its arguments before it finds that there is no driver."""
    # An integer's sign and width matter too; the shift tells them apart.
    kinds = (max(-1, min(a >> 31, 2)) if type(a) is int else type(a) for a in arguments)
    key = (function, *kinds)
    if key not in _accepted and not has_real_driver():
        with contextlib.suppress(RuntimeError):
            function(*arguments)
        _accepted.add(key)


@functools.cache
def has_real_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
