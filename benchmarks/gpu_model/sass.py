"""Compiles CUDA C for the H100, and reads its machine code (SASS) from nvdisasm's listing."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_model import h100
from cudnnwrap.base.disk_cache import DiskCache
from cudnnwrap.cuda.bindings import library
from cudnnwrap.cuda.nvrtc import Nvrtc

INSTRUCTION_BYTES = 16
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@(!?U?P\w)\s+)?([\w.]+)\s*(.*?)\s*;")
_LABEL = re.compile(r"\s*([.$\w]+):")
_REGISTER = re.compile(r"\bU?[RP]\d+")
_NUMBER = r"\s+(0x[0-9a-f]+)"
_compile = Nvrtc.compile
"""Taken here, since a recording replaces it."""


class Unavailable(Exception):
    """A program that the model needs is not installed."""


@dataclass(frozen=True, slots=True)
class Instruction:
    """`@!P0 LDG.E.128 R4, desc[UR4][R2.64]` has the guard `!P0`, and the modifiers E and 128."""

    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    registers: tuple[str, ...]
    """All that it names, predicates too."""


@dataclass(frozen=True)
class Function:
    code: list[Instruction]
    labels: dict[str, int]
    """Positions in `code`."""
    parameters: list[tuple[int, int]]
    """For each, its offset in the constant bank and its size."""
    registers: int
    shared_bytes: int


@functools.cache
def nvdisasm() -> str:
    """The path of the wheel's program, or else of a CUDA toolkit's."""
    find = getattr(library.import_extra("cuda.pathfinder"), "find_nvidia_binary_utility", None)
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(f"{x}/bin" for x in toolkits if x)]
    path = (find and find("nvdisasm")) or shutil.which("nvdisasm", path=os.pathsep.join(folders))
    if not path:
        raise Unavailable("nvdisasm was not found: pip install nvidia-cuda-nvdisasm")
    return path


@functools.cache
def _tools() -> tuple[Nvrtc, DiskCache]:
    compiler = Nvrtc(h100.CAPABILITY)
    return compiler, DiskCache("sass", nvdisasm(), os.path.getsize(nvdisasm()))


def listing(source: str) -> str:
    """What nvdisasm prints for a source, compiled as the product compiles it."""
    compiler, cache = _tools()
    cubin = _compile(compiler, source)

    def disassemble() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
            command = [nvdisasm(), "--no-dataflow", str(path)]
            return subprocess.run(command, capture_output=True, check=True).stdout

    return cache.get(cubin.hex(), disassemble).decode()


def parse(text: str, name: str) -> Function:
    """The kernel of this name in a listing."""
    parts = re.split(r"\n\s*\.section\s+([.\w$]+),", text)
    sections = dict(zip(parts[1::2], parts[2::2]))
    code: list[Instruction] = []
    labels = {}
    for line in sections[f".text.{name}"].splitlines():
        if found := _INSTRUCTION.match(line):
            code.append(_instruction(*found.groups()))
        elif found := _LABEL.match(line):
            labels[found[1]] = len(code)
    registers = re.search(
        rf"EIATTR_REGCOUNT(?:(?!EIATTR).)*index@\({name}\)\s+\S+\s+\.word{_NUMBER}", text, re.S
    )
    shared = re.findall(r"\.zero\s+(\d+)", sections.get(f".nv.shared.{name}", ""))
    assert registers, f"nvdisasm gives no count of registers for {name}"
    parameters = _parameters(sections[f".nv.info.{name}"])
    return Function(code, labels, parameters, int(registers[1], 16), sum(map(int, shared)))


def _instruction(guard: str | None, name: str, operands: str) -> Instruction:
    opcode, *modifiers = name.split(".")
    split = re.split(r",\s*|\s+(?=`)", operands.replace(".reuse", "")) if operands else []
    registers = _REGISTER.findall(f"{guard} {operands}")
    return Instruction(guard, opcode, tuple(modifiers), tuple(map(str.strip, split)), (*registers,))


def _parameters(attributes: str) -> list[tuple[int, int]]:
    """Each KPARAM_INFO has a position, an offset, and a word with the size from its bit 18 on."""
    found, start = {}, 0
    for attribute in attributes.split("nvinfo : ")[1:]:
        shorts = [int(x, 16) for x in re.findall(rf"\.short{_NUMBER}", attribute)]
        if attribute.startswith("EIATTR_KPARAM_INFO"):
            word = bytes(int(x, 16) for x in re.findall(r"\.byte\s+(.*)", attribute)[-1].split(","))
            found[shorts[0]] = shorts[1], int.from_bytes(word, "little") >> 18
        elif attribute.startswith("EIATTR_PARAM_CBANK"):
            start = shorts[0]
    return [(start + offset, size) for _, (offset, size) in sorted(found.items())]
