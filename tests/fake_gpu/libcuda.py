"""Generates the fake GPU's libcuda.so.1 from cuda.h, and loads it in the place of a real one."""

import contextlib
import ctypes
import functools
import os
import shutil
from pathlib import Path
from unittest import SkipTest

from tests.fake_gpu import compiler, driver_header
from tests.fake_gpu.card import Card

NAME = "libcuda.so.1"

# What NVIDIA's libraries are told, by the macros of libcuda.c. All else is refused. That includes
# cuGetExportTable, without which the CUDA runtime does not start, so they can launch nothing.
_ANSWERS = {
    "ACCEPT": """cuInit cuModuleUnload cuLibraryUnload cuFuncSetAttribute cuKernelSetAttribute
        cuFuncSetCacheConfig cuKernelSetCacheConfig""",
    "GIVE_ZERO": "cuDeviceGet cuCtxGetDevice cuFuncGetAttribute cuKernelGetAttribute",
    "GIVE_ONE": """cuDeviceGetCount cuOccupancyMaxActiveBlocksPerMultiprocessor
        cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cuOccupancyMaxActiveClusters""",
    "GIVE_VERSION": "cuDriverGetVersion",
    "GIVE_HANDLE": """cuCtxGetCurrent cuModuleLoadData cuModuleLoadDataEx cuModuleGetFunction
        cuLibraryLoadData cuLibraryGetKernel cuLibraryGetModule cuKernelGetFunction""",
    "GIVE_TEXT": "cuGetErrorName cuGetErrorString",
}
_WRITTEN_OUT = {"cuGetProcAddress", "cuGetProcAddress_v2", "cuDeviceGetAttribute"}


class Unavailable(SkipTest):
    """The fake GPU cannot run in this process. A test that meets this is skipped."""


@functools.cache
def build() -> Path:
    """The library, alone in a folder that can go on LD_LIBRARY_PATH."""
    if not (shutil.which("g++") and driver_header.folder()):
        raise Unavailable("the fake GPU needs g++, and cuda.h from the cuda12 or cuda13 extra")
    macros = {name: macro for macro, names in _ANSWERS.items() for name in names.split()}
    source = Path(__file__).with_suffix(".c").read_text() + "\n".join(
        f"{macros.get(name, 'REFUSE')}({name})"
        for name in driver_header.symbols()
        if name not in _WRITTEN_OUT
    )
    library = compiler.build(source, (f"-Wl,-soname,{NAME}", "-ldl"), "c")
    path = library.with_suffix("") / NAME
    path.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.symlink_to(library)
    return path


@functools.cache
def load() -> ctypes.CDLL:
    """From now on, whatever in this process asks for the driver gets this library."""
    try:
        loaded = ctypes.CDLL(NAME, os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(str(build()))
    if not hasattr(loaded, "fake_gpu_resolve"):
        raise Unavailable(
            "the fake GPU cannot share a process with NVIDIA's driver; "
            "run its tests apart, with --devices fake_gpu"
        )
    return loaded


@functools.lru_cache(maxsize=1)  # so it does nothing until the GPU model changes
def show_to_libraries(card: Card) -> None:
    ctypes.c_int.in_dll(load(), "fake_gpu_driver_version").value = card.properties["driverVer"]
    values, known = (ctypes.c_int * 256).in_dll(load(), "fake_gpu_attributes"), card.attributes
    for number, name in driver_header.device_attributes().items():
        values[number] = known.get(name, 0)
