"""A device's primary context, and the ownership of what is made in it."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cudnnwrap.core.collector import collector_paused
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import DeviceError, LibraryError, NoDeviceError
from cudnnwrap.cuda.bindings import driver

CAPTURING = threading.RLock()
"""Held during a native capture, which a wait for the whole device would invalidate.

The collector is paused under it: it would take a pool's lock, whose holder may wait for this one.
"""


def scale_of(dtype: DataType) -> Any:
    """The C type of alpha and beta, in every library."""
    return ctypes.c_double if dtype is DataType.FLOAT64 else ctypes.c_float


class Owned:
    """A native object, which ctypes accepts as an argument. It is destroyed before its parents."""

    def __init__(self, value: Any, destroy: Callable[[int], object], *parents: object) -> None:
        self.value = int(value)
        self._as_parameter_ = ctypes.c_void_p(self.value)
        self.close = weakref.finalize(self, _destroy, destroy, self.value, os.getpid(), parents)
        self.close.atexit = False  # the driver may be gone by then, and frees it all anyway

    @classmethod
    def create(
        cls,
        create: Callable[..., None],
        destroy: Callable[[int], object],
        *arguments: Any,
        parents: tuple[object, ...] = (),
    ) -> "Owned":
        """From a function whose first argument receives the object."""
        value = ctypes.c_void_p()
        create(ctypes.byref(value), *arguments)
        return cls(value.value, destroy, *parents)


def _destroy(destroy: Callable[[int], object], value: int, pid: int, parents: object) -> None:
    if pid == os.getpid():
        with suppress(LibraryError):  # a broken context has already raised from the user's call
            destroy(value)


class Context:
    """The primary context, which other CUDA libraries in the process share."""

    def __init__(self, index: int) -> None:
        self.driver = cu = driver.Checked(driver.import_driver())
        try:
            cu.cuInit(0)
            count = cu.cuDeviceGetCount()
        except LibraryError as error:
            if error.status == driver.NO_DEVICE:
                raise NoDeviceError("the NVIDIA driver sees no card") from error
            if error.status == driver.STUB_LIBRARY:
                raise NoDeviceError("there is no NVIDIA driver, only CUDA's link stub") from error
            raise
        if index >= count:
            raise DeviceError(f"there is no cuda:{index}: the driver sees {count} card(s)")
        self.index = index
        device = cu.cuDeviceGet(index)
        self.native = cu.cuDevicePrimaryCtxRetain(device)
        self._retained = Owned(self.native, lambda _: cu.cuDevicePrimaryCtxRelease(device))
        self._pid = os.getpid()
        self.name, self.capability = self._name(device), self._capability(device)
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT", device)
        self.bind()

    def describe(self, index: int) -> str:
        """Any card, without starting it."""
        device = self.driver.cuDeviceGet(index)
        memory = self.driver.cuDeviceTotalMem(device) / 2**30
        return f"{self._name(device)}, sm_{self._capability(device)}, {memory:.0f} GiB"

    def _name(self, device: Any) -> str:
        return str(self.driver.cuDeviceGetName(256, device).split(b"\0")[0].decode().strip())

    def _capability(self, device: Any) -> int:
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{n}", device) for n in ("MAJOR", "MINOR")
        )
        return 10 * major + minor

    def _attribute(self, name: str, device: Any) -> int:
        attribute = getattr(self.driver.module.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver.cuDeviceGetAttribute(attribute, device))

    def bind(self) -> None:
        """Make this context the calling thread's; another library may have changed that."""
        if self._pid != os.getpid():
            raise DeviceError("CUDA cannot be used after fork; start the process with 'spawn'")
        self.driver.cuCtxSetCurrent(self.native)

    def sync(self) -> None:
        with CAPTURING, collector_paused():
            self.bind()
            self.driver.cuCtxSynchronize()

    def at_once(self, destroy: Callable[[int], object]) -> Callable[[int], None]:
        """A destructor for what CUDA itself keeps until pending work is done."""

        def bound(value: int) -> None:
            # It may run in the middle of work on another card, ours or another library's.
            interrupted = self.driver.cuCtxGetCurrent()
            try:
                self.bind()
                destroy(value)
            finally:
                self.driver.cuCtxSetCurrent(interrupted)

        return bound

    def when_idle(self, destroy: Callable[[int], object]) -> Callable[[int], None]:
        """A destructor for what pending work may still need."""

        def waiting(value: int) -> None:
            with CAPTURING, collector_paused():
                with suppress(LibraryError):
                    self.driver.cuCtxSynchronize()
                destroy(value)

        return self.at_once(waiting)
