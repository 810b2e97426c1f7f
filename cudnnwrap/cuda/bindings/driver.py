"""The driver and NVRTC, through cuda-python, with the status check."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from cudnnwrap.base.errors import LibraryError, NoDeviceError
from cudnnwrap.cuda.bindings.library import import_extra

OUT_OF_MEMORY = 2
STUB_LIBRARY = 34
NO_DEVICE = 100
NOT_FOUND = 500
NOT_READY = 600

_FAULT = (
    "an earlier kernel has faulted, and this process cannot use the GPU again; "
    "run with CUDA_LAUNCH_BLOCKING=1 to find it"
)
_REMEDIES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "free some buffers, then call the handler's trim()",
    "CUDA_ERROR_NOT_INITIALIZED": "if this process was forked, start it with 'spawn'",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "another process has the GPU to itself",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the driver's library and kernel module differ; reboot",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "NVRTC is newer than the driver; update the driver",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "use a smaller block",
    "CUDA_ERROR_ILLEGAL_ADDRESS": _FAULT,
    "CUDA_ERROR_MISALIGNED_ADDRESS": _FAULT,
    "CUDA_ERROR_LAUNCH_FAILED": _FAULT,
}


def import_driver() -> Any:
    """`cuda.bindings.driver`, if there is a driver for it to call."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise NoDeviceError(f"there is no NVIDIA driver ({error})") from error
    return import_extra("cuda.bindings.driver")


class Checked:
    """A module of cuda-python whose functions return their results, and raise on a failure."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.module, name)

        def call(*arguments: Any) -> Any:
            status, *results = function(*arguments)
            if status:
                text = filter(None, [f"{name} failed: {status.name}", _REMEDIES.get(status.name)])
                raise LibraryError("; ".join(text), int(status))
            return results[0] if len(results) == 1 else results

        setattr(self, name, call)
        return call
