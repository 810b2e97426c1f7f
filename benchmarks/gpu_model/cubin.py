"""Compiles CUDA C for the H100, and reads each kernel's code and resources from the ELF file."""

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.gpu_model import h100
from cudnnwrap.cuda.nvrtc import Nvrtc

_REGISTER_COUNT, _PARAMETER, _PARAMETER_BANK = 0x2F, 0x17, 0x0A
"""The attributes that nvdisasm calls EIATTR_REGCOUNT, EIATTR_KPARAM_INFO and EIATTR_PARAM_CBANK."""
_HAS_LENGTH = 4
"""The format of an attribute whose value follows it."""


class Binary(NamedTuple):
    code: bytes
    parameters: tuple[tuple[int, int], ...]
    """For each, its offset in the constant bank and its size."""
    registers: int
    shared_bytes: int


class _Section(NamedTuple):
    content: bytes
    size: int
    info: int
    """That of a kernel's code has the number of its symbol in the low 24 bits."""


@functools.cache
def _compiler() -> Nvrtc:
    return Nvrtc(h100.CAPABILITY)


def kernels_of(source: str) -> dict[str, Binary]:
    """By their names. They are compiled as the product compiles them."""
    sections = _sections(_compiler().compile(source))
    counts = _attributes(sections[".nv.info"].content, _REGISTER_COUNT)
    registers = dict(struct.unpack("<II", value) for value in counts)
    kernels = {}
    for title, text in sections.items():
        if (name := title.removeprefix(".text.")) != title:
            shared = sections.get(f".nv.shared.{name}")
            kernels[name] = Binary(
                text.content,
                _parameters(sections[f".nv.info.{name}"].content),
                registers[text.info & 0xFFFFFF],
                shared.size if shared else 0,
            )
    return kernels


def _sections(image: bytes) -> dict[str, _Section]:
    start, stride, count, of_names = struct.unpack_from("<40xQ10xHHH", image)
    headers = [struct.unpack_from("<I20xQQ4xI", image, start + n * stride) for n in range(count)]
    sections = [_Section(image[at : at + size], size, info) for _, at, size, info in headers]
    names = (sections[of_names].content[header[0] :].partition(b"\0")[0] for header in headers)
    return dict(zip(map(bytes.decode, names), sections))


def _attributes(content: bytes, wanted: int) -> Iterator[bytes]:
    while content:
        form, kind, length = struct.unpack_from("<BBH", content)
        end = 4 + length * (form == _HAS_LENGTH)
        if kind == wanted:
            yield content[4:end]
        content = content[end:]


def _parameters(content: bytes) -> tuple[tuple[int, int], ...]:
    """Each has a position, an offset, and a word with its size from bit 18 on."""
    start = sum(struct.unpack("<4xH2x", x)[0] for x in _attributes(content, _PARAMETER_BANK))
    found = sorted(struct.unpack("<4xHHI", x) for x in _attributes(content, _PARAMETER))
    return tuple((start + offset, word >> 18) for _, offset, word in found)
