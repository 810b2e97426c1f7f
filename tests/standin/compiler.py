"""Builds CUDA C for the host with g++, and keeps the results on disk."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_COMMON = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-strict-aliasing")
_RUNTIME = (
    "-O2",
    "-U_FORTIFY_SOURCE",  # which would refuse a jump to another fiber's stack
    "-fcf-protection=none",
    "-Wl,--no-as-needed",  # kernels find libm through the runtime
    "-lm",
)
_KERNEL = (
    "-O1",
    "-w",
    "-ffp-contract=off",
    "-fwrapv",
    "-fvisibility=hidden",
    "-fno-gnu-unique",
    "-fno-stack-protector",
    "-U_FORTIFY_SOURCE",
    # Only for the calls that these put before each access: runtime.cpp answers them. The address
    # sanitizer would pass over shared variables, and over the alignment of a vector struct.
    "-fsanitize=thread,alignment",
    "-nostdlib",
    "-Wl,--no-as-needed",
)
_DYNAMIC_SHARED = re.compile(
    r"extern\s+__shared__\s+(?:__align__\s*\(\w+\)\s*)?([\w\s:<>]+?)\s+(\w+)\s*\[\s*\]\s*;"
)
_FP16 = re.compile(r"""#\s*include\s*[<"]cuda_fp16\.h[>"]""")


@functools.cache
def runtime() -> ctypes.CDLL:
    return _build(_read("launch.h") + _read("runtime.cpp"), _RUNTIME)


@functools.cache
def build_kernels(source: str) -> ctypes.CDLL:
    source = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)cw_dynamic_shared;", source)
    source, halves = _FP16.subn("", source)
    headers = "".join(map(_read, ["launch.h", "shim.h", *["fp16.h"] * bool(halves)]))
    text = f'{headers}#line 1 "kernel.cu"\n{source}'
    return _build(text, (*_KERNEL, runtime()._name))


@functools.cache
def _read(name: str) -> str:
    return f'#line 1 "{name}"\n{(_HERE / name).read_text()}'


@functools.cache
def folder() -> Path:
    path = Path(tempfile.gettempdir(), f"cudnnwrap-standin-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    if path.stat().st_uid != os.getuid():
        raise PermissionError(f"{path} is another user's, and code is loaded from it")
    return path


def _build(text: str, options: tuple[str, ...]) -> ctypes.CDLL:
    digest = hashlib.sha256(repr((text, _COMMON, options)).encode()).hexdigest()
    path = folder() / f"{digest[:32]}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")  # other processes see it whole or not at all
        command = ["g++", *_COMMON, "-x", "c++", "-", "-x", "none", *options, "-o", draft]
        result = subprocess.run(command, input=text, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"g++ cannot build this for the host:\n{result.stderr}")
        draft.replace(path)
    return ctypes.CDLL(str(path))
