"""The C functions that cuda.bindings gets from libcuda.so.1, which lead into a `Driver`."""

import ctypes
import functools
import importlib
import inspect
import threading
from collections.abc import Callable

from tests.fake_gpu import driver_header, libcuda
from tests.fake_gpu.driver import Driver
from tests.fake_gpu.driver_header import Prototype, c_type
from tests.fake_gpu.ledger import Result

_PER_THREAD_DEFAULT_STREAM = 2  # CUdriverProcAddress_flags
_STREAM_PER_THREAD = 2  # CUstream
_ALIASES = {"cuGraphInstantiateWithFlags": "cuGraphInstantiate"}  # a macro in cuda.h


class _Route(threading.local):
    driver: Driver | None = None
    """Where this thread's calls go. The class's value is the machine's GPU, if it has one."""


_route = _Route()


def serve_the_process(driver: Driver | None) -> None:
    """Make this the driver that plain `cuda.bindings.driver` reaches, in every thread."""
    _connect()
    _Route.driver = driver


class RoutedBindings:
    """The real `cuda.bindings.driver`, whose calls reach one driver among the process's many."""

    def __init__(self, driver: Driver) -> None:
        _connect()
        self._bindings, self._driver = importlib.import_module("cuda.bindings.driver"), driver

    def __getattr__(self, name: str):
        found = getattr(self._bindings, name)
        is_function = name.startswith("cu") and name[2].isupper()
        return functools.partial(self._call, found) if is_function else found

    def _call(self, function: Callable, *arguments: object) -> tuple:
        # A finalizer may call another driver in between.
        outer, _route.driver = _route.driver, self._driver
        try:
            return function(*arguments)
        finally:
            _route.driver = outer


@functools.cache
def _connect() -> None:
    signature = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_uint64
    slot = ctypes.c_void_p.in_dll(libcuda.load(), "fake_gpu_resolve")
    slot.value = _address(ctypes.CFUNCTYPE(*signature)(_resolve))


def _address(callback: object) -> int:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # C keeps it until the process ends
    return ctypes.cast(callback, ctypes.c_void_p).value


def _resolve(name: bytes, version: int, flags: int) -> int | None:
    per_thread = flags == _PER_THREAD_DEFAULT_STREAM
    prototype = driver_header.prototype(name.decode(), version, per_thread)
    if prototype is None:
        return None
    entry = _Entry(prototype)
    return _address(ctypes.CFUNCTYPE(ctypes.c_int, *entry.types)(entry))


class _Entry:
    """One version of a function. Its method's results go to the first pointers it may write to."""

    def __init__(self, prototype: Prototype) -> None:
        self._prototype, parameters = prototype, prototype.parameters
        self._name = _ALIASES.get(prototype.name, prototype.name)
        self._method = method = getattr(Driver, self._name, None)
        if method and _parameter_count(method) + method.results != len(parameters):
            self._method = None  # it is written for another version
        self.types = [c_type(each) for each in parameters] if self._method else []
        writable = [n for n, each in enumerate(parameters) if "*" in each and "const" not in each]
        self._outputs = {
            n: c_type(parameters[n].removesuffix("*").strip())
            for n in writable[: method.results if self._method else 0]
        }

    def __call__(self, *arguments: int) -> int:
        driver = _route.driver
        if driver is None:
            return Result.NO_DEVICE
        if self._method is None:
            text = f"{self._name}: the fake GPU lacks it, in version {self._prototype.version}"
            driver.ledger.violations.append(text)
            return Result.NOT_SUPPORTED
        call = functools.partial(self._call, driver, arguments)
        return driver.ledger.answer_c(self._name, call, Result.UNKNOWN)

    def _call(self, driver: Driver, arguments: tuple[int, ...]) -> int:
        status, value = driver.call(self._name, self._inputs(arguments))
        if not status:
            results = value if len(self._outputs) > 1 else [value]
            for (n, kind), result in zip(self._outputs.items(), results):
                kind.from_address(arguments[n]).value = result
        return status

    def _inputs(self, arguments: tuple[int, ...]) -> list[int]:
        if self._prototype.per_thread:
            arguments = [
                value or _STREAM_PER_THREAD if kind == "CUstream" else value
                for kind, value in zip(self._prototype.parameters, arguments)
            ]
        return [value for n, value in enumerate(arguments) if n not in self._outputs]


def _parameter_count(method: Callable) -> int:
    return len(inspect.getfullargspec(method).args) - 1
