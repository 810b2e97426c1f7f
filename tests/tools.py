"""The tools that tests need. Without one they skip, except in CI, where they fail."""

import functools
import importlib
import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from benchmarks.gpu_model import sass

_MODULES = ("cuda.bindings.driver", "cuda.bindings.nvrtc", "cuda.pathfinder")
_LIBRARIES = (
    "libcudnn.so*",
    "libcublasLt.so*",
    "libcufft.so*",
    "libcurand.so*",
    "libnvrtc.so*",
    "libnccl.so*",
)
_HEADERS = (
    "cudnn.h",
    "cublasLt.h",
    "cufft.h",
    "curand.h",
    "cuda_runtime.h",
    "crt/host_config.h",
    "nv/target",
)


def need_compiler():
    """Skip unless g++, which builds the fake GPU's kernels, is installed."""
    if not shutil.which("g++"):
        missing("g++ is not installed")


def need_cuda_wheels(headers=False):
    """The libraries and cuda.bindings; with `headers`, also all that their headers include."""
    if absent := _absent_libraries():
        missing(f"{', '.join(absent)} not found: install the cuda12 or cuda13 extra")
    if headers and (absent := [name for name in _HEADERS if not _find(f"include/{name}")]):
        missing(f"{', '.join(absent)} not found: install the headers12 or headers13 group")


def need_nvdisasm():
    """The disassembler, and what compiles code for it."""
    need_cuda_wheels()
    try:
        sass.nvdisasm()
    except sass.Unavailable as error:
        missing(str(error))


def include_folders():
    return _find("include")


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@functools.cache
def _absent_libraries():
    absent = [name for name in _LIBRARIES if not _find(f"lib/{name}")]
    for module in _MODULES:
        try:
            importlib.import_module(module)
        except ImportError:
            absent.append(module)
    return absent


def _find(pattern):
    """The paths that match `pattern` in any of NVIDIA's wheels."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    return sorted(path for root in roots for path in Path(root).glob(f"*/{pattern}"))
