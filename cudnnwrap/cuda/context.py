"""A GPU and its primary context, as one handler uses them."""

import ctypes
import weakref
from typing import Any

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import DeviceError, LibraryError, NoDeviceError
from cudnnwrap.base.lifetime import sentinel
from cudnnwrap.cuda.bindings import driver
from cudnnwrap.cuda.ownership import NativeObject, PendingWork, PrimaryContext, capture_lock


def scalar_ctype(dtype: DataType) -> Any:
    """Return the C type that cuDNN and cuBLAS expect for alpha and beta with data of `dtype`."""
    return ctypes.c_double if dtype is DataType.FLOAT64 else ctypes.c_float


class EventPool:
    """Events without timing, each recorded again once its last user is gone.

    That is safe at once, since a wait that is enqueued keeps to the record that it was given.
    """

    def __init__(self, cu: driver.Checked, pending: PendingWork) -> None:
        self._cu, self._pending, self._closed = cu, pending, False
        self._events: dict[int, tuple[weakref.ref[object], NativeObject]] = {}
        """By the id of a weak reference to its lease."""
        self._returned: list[object] = []
        """The references that have died. A callback written in Python could lose a Ctrl-C."""

    def record(self, stream: int) -> tuple[NativeObject, object]:
        """Return an event at the end of a stream's work, and a lease to hold while it is in use."""
        try:
            _, event = self._events.pop(id(self._returned.pop()))
        except LookupError:
            event = self._pending.record(stream)
        else:
            self._cu.cuEventRecord(event.value, stream)
        lease = sentinel()
        if not self._closed:
            reference = weakref.ref(lease, self._returned.append)
            self._events[id(reference)] = reference, event
        return event, lease

    def close(self) -> None:
        """From now on, an event is destroyed with its last user."""
        self._closed = True
        self._events.clear()


class Context:
    """A GPU's properties, its primary context, and the handler's work that is pending on it."""

    def __init__(self, index: int) -> None:
        self.driver = cu = driver.Checked(driver.import_driver())
        try:
            cu.cuInit(0)
            count = cu.cuDeviceGetCount()
        except LibraryError as error:
            if error.status == driver.NO_DEVICE:
                raise NoDeviceError("the NVIDIA driver sees no GPU") from error
            if error.status == driver.STUB_LIBRARY:
                raise NoDeviceError("there is no NVIDIA driver, only CUDA's link stub") from error
            raise
        if index >= count:
            raise DeviceError(f"there is no cuda:{index}: the driver sees {count} GPU(s)")
        self.index = index
        device = cu.cuDeviceGet(index)
        primary = PrimaryContext(cu, device)
        self.native, self.bind = primary.native, primary.bind
        self.immediate_destructor = primary.immediate_destructor
        self.pending = PendingWork(cu, primary)
        self.events = EventPool(cu, self.pending)
        self.waiting_destructor = self.pending.waiting_destructor
        self.name, self.capability = self._name(device), self._capability(device)
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT", device)
        self.concurrent_managed_access = bool(self._attribute("CONCURRENT_MANAGED_ACCESS", device))
        self.bind()

    def describe(self, index: int) -> str:
        """Return the name, architecture and memory of any GPU, without creating a context on it."""
        device = self.driver.cuDeviceGet(index)
        memory = self.driver.cuDeviceTotalMem(device) / 2**30
        return f"{self._name(device)}, sm_{self._capability(device)}, {memory:.0f} GiB"

    def _name(self, device: Any) -> str:
        return str(self.driver.cuDeviceGetName(256, device).split(b"\0")[0].decode().strip())

    def _capability(self, device: Any) -> int:
        """Return the compute capability as in `sm_90`."""
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{n}", device) for n in ("MAJOR", "MINOR")
        )
        return 10 * major + minor

    def _attribute(self, name: str, device: Any) -> int:
        attribute = getattr(self.driver.module.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver.cuDeviceGetAttribute(attribute, device))

    def sync(self) -> None:
        """Wait for the whole device. No finalizer may call this, since it would break a capture."""
        with capture_lock():
            self.bind()
            self.driver.cuCtxSynchronize()
            self.pending.forget_finished()
