"""Learns from the real NVRTC which source and which PTX each cubin came from."""

import ctypes
import functools
import hashlib
import importlib
import struct
import threading
from pathlib import Path

import numpy as np

from tests.fake_gpu.compiler import folder
from tests.fake_gpu.ledger import Result, require


def _path(image: int, suffix: str) -> Path:
    """On disk, since the product keeps its cubins there."""
    return folder() / f"{_digest(image).hex()[:32]}{suffix}"


@functools.cache
def watch_nvrtc() -> None:
    """Listens for the rest of the process, since kernels are compiled on first use."""
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    create, get_cubin = nvrtc.nvrtcCreateProgram, nvrtc.nvrtcGetCUBIN
    programs = {}

    def create_and_note(source, *arguments):
        status, program = create(source, *arguments)
        if not status:
            programs[int(program)] = bytes(source)
        return status, program

    def get_and_note(program, cubin):
        (status,) = get_cubin(program, cubin)
        if not status and int(program) in programs:
            image = np.frombuffer(cubin, np.uint8).ctypes.data
            ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
            nvrtc.nvrtcGetPTX(program, ptx)
            _write(_path(image, ".ptx"), ptx.rstrip(b"\0"))
            _write(_path(image, ".cu"), programs[int(program)])
        return (status,)

    nvrtc.nvrtcCreateProgram, nvrtc.nvrtcGetCUBIN = create_and_note, get_and_note


def source_of(image: int, architecture: int) -> str:
    require(image and ctypes.string_at(image, 4) == b"\x7fELF", Result.INVALID_IMAGE, "not a cubin")
    abi, flags = struct.unpack("<8xB39xI", ctypes.string_at(image, 52))
    built_for = (flags >> 8 if abi >= 8 else flags) & 0xFF  # CUDA 13 moved it up a byte
    require(built_for == architecture, Result.NO_BINARY_FOR_GPU, f"built for sm_{built_for}")
    path = _path(image, ".cu")
    require(path.exists(), Result.INVALID_IMAGE, "NVRTC did not make this cubin")
    return path.read_text()


def ptx_of(image: int) -> str:
    """What ptxas was given, for a cubin that `source_of` accepts."""
    return _path(image, ".ptx").read_text()


def _write(path: Path, content: bytes) -> None:
    """Other processes see the file whole or not at all."""
    draft = path.with_suffix(f".{threading.get_native_id()}")
    draft.write_bytes(content)
    draft.replace(path)


def _digest(image: int) -> bytes:
    """The driver is given no length: an ELF file ends with one of its two header tables."""
    header = struct.unpack("<32xQQ6xHHHH", ctypes.string_at(image, 62))
    segments, sections, segment_size, segment_count, section_size, section_count = header
    size = max(segments + segment_size * segment_count, sections + section_size * section_count)
    return hashlib.sha256(ctypes.string_at(image, size)).digest()
