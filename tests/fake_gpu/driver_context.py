"""The driver's functions for the device and its primary context."""

import ctypes

from tests.fake_gpu import card, driver_header
from tests.fake_gpu.ledger import Ledger, Refused, Result, require
from tests.fake_gpu.memory import Memory
from tests.fake_gpu.streams import Scheduler

NOTHING, INIT, CONTEXT = range(3)
PRIMARY_CONTEXT = 0xC00


def api(results: int = 0, needs: int = CONTEXT):
    """Declares a driver function, which returns the values of this many output parameters."""

    def declare(function):
        function.results, function.needs = results, needs
        return function

    return declare


def _check_device(device: int) -> None:
    require(device == 0, Result.INVALID_DEVICE, f"there is no device {device}")


class ContextCalls:
    def __init__(self, ledger: Ledger, memory: Memory, scheduler: Scheduler) -> None:
        self._ledger, self._memory, self._scheduler = ledger, memory, scheduler
        self._initialized = False

    def _run(self, name: str, arguments: list[int]) -> object:
        function = getattr(self, name)
        ready = self._initialized or function.needs == NOTHING
        require(ready, Result.NOT_INITIALIZED, "before cuInit")
        if function.needs == CONTEXT:
            self._ledger.need_context()
        return function(*arguments)

    @api(needs=NOTHING)
    def cuInit(self, flags):
        require(flags == 0, Result.INVALID_VALUE, "the flags must be 0")
        self._initialized = True

    @api(results=1, needs=NOTHING)
    def cuDriverGetVersion(self):
        return self._ledger.card.properties["driverVer"]

    @api(results=1, needs=INIT)
    def cuDeviceGetCount(self):
        return 1

    @api(results=1, needs=INIT)
    def cuDeviceGet(self, ordinal):
        if ordinal != 0:  # no violation: callers probe for a device this way
            raise Refused(Result.INVALID_DEVICE)
        return ordinal

    @api(needs=INIT)
    def cuDeviceGetName(self, target, length, device):
        _check_device(device)
        # The name keeps a report of this run from being taken for a real GPU's.
        name = f"{self._ledger.card.properties['deviceName']} (fake GPU, not a GPU)".encode()
        (ctypes.c_char * length).from_address(target).value = name[: length - 1]

    @api(results=1, needs=INIT)
    def cuDeviceGetAttribute(self, attribute, device):
        _check_device(device)
        return self._ledger.card.attributes[driver_header.device_attributes()[attribute]]

    @api(results=1, needs=INIT)
    def cuDeviceTotalMem(self, device):
        _check_device(device)
        return self._memory.capacity

    @api(results=1, needs=INIT)
    def cuDevicePrimaryCtxRetain(self, device):
        _check_device(device)
        self._ledger.retained += 1
        return PRIMARY_CONTEXT

    @api(needs=INIT)
    def cuDevicePrimaryCtxRelease(self, device):
        _check_device(device)
        require(self._ledger.retained, Result.INVALID_CONTEXT, "the context is not retained")
        self._ledger.retained -= 1
        if not self._ledger.retained:
            self._scheduler.drain()
            self._memory.lose_all()
            self._ledger.lose_context()

    @api(needs=INIT)
    def cuCtxSetCurrent(self, context):
        require(context in (0, PRIMARY_CONTEXT), Result.INVALID_CONTEXT, "an unknown context")
        self._ledger.thread.context = context

    @api(results=1, needs=INIT)
    def cuCtxGetCurrent(self):
        return getattr(self._ledger.thread, "context", 0)

    @api()
    def cuCtxSynchronize(self):
        self._scheduler.synchronize()

    @api(results=2)
    def cuCtxGetStreamPriorityRange(self):
        return card.PRIORITIES
