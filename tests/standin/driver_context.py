"""The driver's functions for the device and its primary context."""

import importlib

from tests.standin import card
from tests.standin.ledger import Ledger, Refused, Result, require
from tests.standin.memory import Memory
from tests.standin.streams import Scheduler

NOTHING, INIT, CONTEXT = range(3)
PRIMARY_CONTEXT = 0xC00


def api(*results: type | str, needs: int = CONTEXT):
    """Declares the types of a function's results, those of cuda.bindings by name."""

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

    def check_ready(self, needs: int) -> None:
        require(self._initialized or needs == NOTHING, Result.NOT_INITIALIZED, "before cuInit")
        if needs == CONTEXT:
            self._ledger.need_context()

    @api(needs=NOTHING)
    def cuInit(self, flags):
        require(flags == 0, Result.INVALID_VALUE, "the flags must be 0")
        self._initialized = True

    @api(int, needs=NOTHING)
    def cuDriverGetVersion(self):
        return self._ledger.card.properties["driverVer"]

    @api(int, needs=INIT)
    def cuDeviceGetCount(self):
        return 1

    @api("CUdevice", needs=INIT)
    def cuDeviceGet(self, ordinal):
        if ordinal != 0:  # a fair way to ask whether there is one
            raise Refused(Result.INVALID_DEVICE)
        return ordinal

    @api(bytes, needs=INIT)
    def cuDeviceGetName(self, length, device):
        _check_device(device)
        name = self._ledger.card.properties["deviceName"].encode()[: length - 1]
        return (name + b"\0").ljust(length)  # cuda.bindings returns its whole buffer

    @api(int, needs=INIT)
    def cuDeviceGetAttribute(self, attribute, device):
        _check_device(device)
        names = importlib.import_module("cuda.bindings.driver").CUdevice_attribute
        name = names(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        return self._ledger.card.attributes[name]

    @api(int, needs=INIT)
    def cuDeviceTotalMem(self, device):
        _check_device(device)
        return self._memory.capacity

    @api("CUcontext", needs=INIT)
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

    @api("CUcontext", needs=INIT)
    def cuCtxGetCurrent(self):
        return getattr(self._ledger.thread, "context", 0)

    @api()
    def cuCtxSynchronize(self):
        self._scheduler.synchronize()

    @api(int, int)
    def cuCtxGetStreamPriorityRange(self):
        return card.PRIORITIES
