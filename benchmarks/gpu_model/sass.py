"""Reads machine code (SASS) from what nvdisasm prints."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_model import h100
from cudnnwrap.cuda.bindings import library

INSTRUCTION_BYTES = 16
NOT_FOUND = "nvdisasm was not found"
_LINE = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", re.MULTILINE)
_PARTS = re.compile(r"(?:@(!?U?P\w)\s+)?([\w.]+)\s*(.*)")
_REGISTER = re.compile(r"\bU?[RP]\d+")


class Unavailable(Exception):
    """nvdisasm is not installed, or cannot read the code."""


@dataclass(frozen=True, slots=True, eq=False)
class Instruction:
    """`@!P0 LDG.E.128 R4, desc[UR4][R2.64]` has the guard `!P0`, and the modifiers E and 128."""

    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    registers: tuple[str, ...]
    """All that it names, predicates too."""


@dataclass(frozen=True)
class Code:
    instructions: list[Instruction]
    address: int
    """Of the first. A branch names its target by its address."""


@functools.cache
def nvdisasm() -> str:
    """The path of the wheel's program, or else of a CUDA toolkit's."""
    find = getattr(library.import_extra("cuda.pathfinder"), "find_nvidia_binary_utility", None)
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(f"{x}/bin" for x in toolkits if x)]
    path = (find and find("nvdisasm")) or shutil.which("nvdisasm", path=os.pathsep.join(folders))
    if not path:
        raise Unavailable(f"{NOT_FOUND}: pip install nvidia-cuda-nvdisasm")
    return path


def disassemble(kernels: Collection[bytes]) -> dict[bytes, Code]:
    """They are put end to end, since nvdisasm takes longer to start than to read one."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "code")).write_bytes(b"".join(kernels))
        command = [nvdisasm(), "--binary", f"SM{h100.CAPABILITY}", str(path)]
        done = subprocess.run(command, capture_output=True, text=True)
    lines = _LINE.findall(done.stdout)
    if done.returncode or len(lines) * INSTRUCTION_BYTES != sum(map(len, kernels)):
        raise Unavailable(f"{command[0]} could not read the kernels: {done.stderr.strip()}")
    parse, codes, start = functools.cache(_instruction), {}, 0
    for kernel in kernels:
        end = start + len(kernel) // INSTRUCTION_BYTES
        codes[kernel] = Code(list(map(parse, lines[start:end])), start * INSTRUCTION_BYTES)
        start = end
    return codes


def _instruction(line: str) -> Instruction:
    parts = _PARTS.fullmatch(line.replace(".reuse", ""))
    assert parts, line
    opcode, *modifiers = parts[2].split(".")
    operands = parts[3].replace(",", " ").split()
    registers = _REGISTER.findall(f"{parts[1]} {parts[3]}")
    return Instruction(parts[1], opcode, (*modifiers,), (*operands,), (*registers,))
