"""What cuda.h and cudaTypedefs.h, from NVIDIA's wheel, say about the driver's functions."""

import ctypes
import functools
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

_TYPEDEF = re.compile(r"\(CUDAAPI \*PFN_(cu\w+)_v(\d+)(_ptds|_ptsz)?\)\s*\((.*?)\);", re.DOTALL)
_SCALARS = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "unsigned short": ctypes.c_ushort,
    "unsigned char": ctypes.c_ubyte,
    "unsigned long long": ctypes.c_ulonglong,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
}


@dataclass(frozen=True)
class Prototype:
    """One version of a function."""

    name: str
    version: int
    per_thread: bool
    """Whether stream 0 means the calling thread's own stream."""
    parameters: tuple[str, ...]
    """Their types, as C spells them."""


def prototype(name: str, version: int, per_thread: bool) -> Prototype | None:
    """The choice of cuGetProcAddress: the newest version that is no newer than the one asked."""
    fitting = [
        each
        for each in _prototypes().get(name, [])
        if each.version <= version and (per_thread or not each.per_thread)
    ]
    return max(fitting, key=lambda each: (each.version, each.per_thread), default=None)


def symbols() -> list[str]:
    """What libcuda.so.1 exports, such as cuMemcpyHtoD, cuMemcpyHtoD_v2 and cuMemcpyHtoD_v2_ptds."""
    text = _read("cuda.h")
    names = re.findall(r"CUDAAPI\s+(cu\w+)\s*\(", text)
    names += re.findall(r"#\s*define\s+cu\w+\s+(cu\w+)", text)
    for suffix, name in re.findall(r"__CUDA_API_(PTDS|PTSZ)\((cu\w+)\)", text):
        names += [name, f"{name}_{suffix.lower()}"]
    return sorted(set(names))


@functools.cache
def device_attributes() -> dict[int, str]:
    """The names after CU_DEVICE_ATTRIBUTE_, by their values."""
    found = re.findall(r"CU_DEVICE_ATTRIBUTE_(\w+)\s*=\s*(\d+)", _read("cuda.h"))
    return {int(value): name for name, value in found}


@functools.cache
def c_type(spelling: str) -> type:
    """A pointer or a handle is an integer, so that null arrives as 0."""
    if spelling.endswith("*"):
        return ctypes.c_size_t
    if spelling in _SCALARS:
        return _SCALARS[spelling]
    if spelling in _aliases():
        return c_type(_aliases()[spelling])
    if spelling in _enums():
        return ctypes.c_int
    raise NotImplementedError(f"the fake GPU cannot pass a {spelling}")


def folder() -> Path | None:
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    found = (path for root in roots for path in Path(root).glob("*/include/cudaTypedefs.h"))
    return next((path.parent for path in found), None)


@functools.cache
def _prototypes() -> dict[str, list[Prototype]]:
    found = {}
    for name, version, suffix, listed in _TYPEDEF.findall(_read("cudaTypedefs.h")):
        declarations = [] if listed.strip() in ("", "void") else listed.split(",")
        types = tuple(re.sub(r"\w+\s*$", "", each).strip() for each in declarations)
        found.setdefault(name, []).append(Prototype(name, int(version), bool(suffix), types))
    return found


@functools.cache
def _aliases() -> dict[str, str]:
    """Where the header has a 64-bit and a 32-bit definition, the first is the 64-bit one."""
    found = re.findall(r"typedef ([\w ]+[ *])\s*(\w+);", _read("cuda.h"))
    return {name: meaning.strip() for meaning, name in reversed(found)}


@functools.cache
def _enums() -> set[str]:
    return set(re.findall(r"typedef enum[^{;]*\{.*?\n\s*\}\s*(\w+);", _read("cuda.h"), re.DOTALL))


@functools.cache
def _read(name: str) -> str:
    return (folder() / name).read_text(errors="replace")
