"""The driver and NVRTC, through cuda-python, with the status check."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from cudnnwrap.core.errors import LibraryError, NoDeviceError
from cudnnwrap.cuda.bindings.library import import_extra

OUT_OF_MEMORY = 2
NO_DEVICE = 100
NOT_READY = 600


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
                raise LibraryError(f"{name} failed: {status.name}", int(status))
            return results[0] if len(results) == 1 else results

        setattr(self, name, call)
        return call
