"""Builds shared libraries for the host with GCC, and keeps them on disk."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from tests.fake_gpu import ptx

_HERE = Path(__file__).parent
_HEADERS = ("launch.h", "ptx/arithmetic.h")
_COMMON = ("-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-ffp-contract=off")
_RUNTIME = (
    "-std=c++17",
    "-O2",
    "-fno-exceptions",
    "-fno-semantic-interposition",
    "-U_FORTIFY_SOURCE",  # which would refuse a jump to another fiber's stack
    "-fcf-protection=none",
    "-Wl,--no-as-needed",  # kernels find libm through the runtime
    "-lm",
)
_KERNEL = (
    "-Og",  # most kernels take longer to build than to run
    "-w",
    "-fno-math-errno",
    "-fno-plt",
    "-fno-stack-protector",
    "-fno-asynchronous-unwind-tables",
    "-nostdlib",
    "-Wl,--no-as-needed",
)


@functools.cache
def folder() -> Path:
    # Raise the number when the files kept for a cubin change, or cached cubins would lack them.
    path = Path(tempfile.gettempdir(), f"cudnnwrap-fake_gpu-2-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    if path.stat().st_uid != os.getuid():
        raise PermissionError(f"{path} is another user's, and code is loaded from it")
    return path


def build(text: str, options: tuple[str, ...], language: str = "c++") -> Path:
    """The shared library of a source in C or C++."""
    return _build_once(text, lambda: text, options, language)


@functools.cache
def runtime() -> ctypes.CDLL:
    definitions = _read("runtime.h", "runtime.cpp", "accesses.cpp", "ptx/arithmetic.cpp")
    return ctypes.CDLL(str(build(f'extern "C" {{\n{_read(*_HEADERS)}}}\n{definitions}', _RUNTIME)))


@functools.cache
def build_kernels(code: str) -> ctypes.CDLL:
    """The library of a PTX module, which is translated only if it is not on disk."""

    def translate() -> str:
        return f'{_read(*_HEADERS)}#line 1 "kernel.c"\n{ptx.translate(code)}'

    options = (*_KERNEL, runtime()._name)  # whose name changes with the headers
    return ctypes.CDLL(str(_build_once(_translator_digest() + code, translate, options, "c")))


@functools.cache
def _read(*names: str) -> str:
    return "".join(f'#line 1 "{name}"\n{(_HERE / name).read_text()}' for name in names)


@functools.cache
def _translator_digest() -> str:
    sources = [path.read_bytes() for path in sorted(_HERE.glob("ptx/*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _build_once(key: str, text: Callable[[], str], options: tuple[str, ...], language: str) -> Path:
    digest = hashlib.sha256(repr((key, _COMMON, options, language)).encode()).hexdigest()
    path = folder() / f"{digest[:32]}.so"
    if not path.exists():
        # Other processes see it whole or not at all.
        draft = path.with_suffix(f".{threading.get_native_id()}")
        command = ["g++", *_COMMON, "-x", language, "-", "-x", "none", *options, "-o", draft]
        result = subprocess.run(command, input=text(), capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"g++ cannot build this for the host:\n{result.stderr}")
        draft.replace(path)
    return path
