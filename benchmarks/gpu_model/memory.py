"""The loads, stores and atomic updates of the threads that are walked, and what they cost."""

import functools
import re
from typing import NamedTuple

import numpy as np

from benchmarks.gpu_model import h100
from benchmarks.gpu_model.arithmetic import DOUBLE_ONE, ONES
from benchmarks.gpu_model.cubin import Binary
from benchmarks.gpu_model.launch import REGION_BITS, Launch, region_address
from benchmarks.gpu_model.registers import DATA, WORD, Array, Registers, following, uniform
from benchmarks.gpu_model.sass import Instruction

_GLOBAL, _SHARED = {"LDG", "STG", "REDG", "RED", "ATOMG"}, {"LDS", "STS", "ATOMS"}
OPCODES = {*_GLOBAL, *_SHARED, "LDL", "STL"}
SMALL = 1 << 20
"""An operand of up to this many bytes is taken to be in L2 already."""
_TINY = 64 << 10
"""And one of up to this many in L1, once a multiprocessor has run a block."""
_DIRECTIONS = {"LDG": (False,), "STG": (True,)}
"""Whether it stores. An atomic update goes both ways."""
_SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "F64": 8, "S64": 8, "128": 16}


class Unwalkable(Exception):
    """The model cannot follow a kernel, and so has no estimate for it."""


class Access(NamedTuple):
    """One instruction's access to global memory."""

    region: int
    is_store: bool
    size: int
    threads: Array
    offsets: Array
    """In the region, for each of the threads."""
    origins: Array | None
    """Of the addresses, if they depend on data."""


@functools.cache
def _decoded(instruction: Instruction) -> tuple[int, str]:
    """The bytes that each thread accesses, and the sum that is their address."""
    size = next((_SIZES[x] for x in instruction.modifiers if x in _SIZES), 4)
    operand = next(x for x in instruction.operands if x.endswith("]"))
    return size, re.findall(r"\[(.*?)\]", operand)[-1]


class Memory:
    def __init__(self, launch: Launch, blocks: int, binary: Binary) -> None:
        self.accesses: list[Access] = []
        self.cycles = 0
        """For which shared and local memory were busy. A bank conflict takes one more."""
        self.conflicts = 0
        self.assumptions: set[str] = set()
        self._regions, self._is_warm = launch.regions, launch.blocks > launch.blocks_at_once(binary)
        self._threads = launch.warps * h100.WARP
        self._count = blocks * self._threads
        shared_bytes = binary.shared_bytes + launch.shared_bytes + h100.RESERVED_SHARED_BYTES
        self._stride = -(-shared_bytes // h100.LINE) * h100.LINE
        self._shared = np.zeros(blocks * self._stride, np.uint8)
        self._shared_origins = np.zeros(blocks * self._stride // 4, np.int64)
        self._has_local_array = False
        self._loaded: set[int] = set()

    def access(self, r: Registers, instruction: Instruction, threads: Array) -> None:
        """Runs an instruction in these threads. It adds a load's latency to `r.done_at`."""
        size, terms = _decoded(instruction)
        addresses = self._of(threads, r.address(terms))
        origins = None if r.origin is None else self._of(threads, r.origin)
        if origins is not None and not origins.any():
            origins = r.origin = None
        if instruction.opcode in _GLOBAL:
            self._global(r, instruction, threads, addresses, origins, size)
            return
        if origins is not None:
            self.assumptions.add("an address in shared or local memory depends on data")
        r.done_at += h100.SHARED_LATENCY
        if instruction.opcode in _SHARED:
            self._in_shared(r, instruction, threads, addresses & 0xFFFFFF, size)
        else:
            self._in_local(r, instruction, addresses, size)
            self.cycles += -(-size * len(threads) // h100.LINE)

    def _of(self, threads: Array, value: Array) -> Array:
        if len(value) == 1:
            return value.repeat(len(threads))
        return value if len(threads) == self._count else value[threads]

    def _to_all(self, threads: Array, values: Array) -> Array:
        if (values == values[0]).all():
            return DATA if values[0] == 1 else values[:1]
        spread = np.zeros(self._count, np.int64)
        spread[threads] = values
        return spread

    def _global(
        self,
        r: Registers,
        instruction: Instruction,
        threads: Array,
        addresses: Array,
        origins: Array | None,
        size: int,
    ) -> None:
        opcode, first = instruction.opcode, int(addresses[0])
        numbers = (addresses + (1 << REGION_BITS - 1) >> REGION_BITS) - 1
        lowest, highest = int(numbers.min()), int(numbers.max())
        if highest < 0 and origins is not None and opcode == "LDG":
            return self._from_table(r, instruction, size)
        if lowest < 0 or highest >= len(self._regions):
            raise Unwalkable(f"{opcode} has an address that is in no operand")
        for number in range(lowest, highest + 1):
            part = slice(None) if lowest == highest else np.flatnonzero(numbers == number)
            if not len(offsets := addresses[part] - region_address(number)):
                continue
            is_inside = offsets.min() >= 0 and offsets.max() + size <= self._regions[number].span
            if origins is None and not is_inside:
                raise Unwalkable(f"{opcode} is out of the bounds of operand {number}")
            of_part = None if origins is None else origins[part]
            for is_store in _DIRECTIONS.get(opcode, (False, True)):
                self.accesses.append(
                    Access(number, is_store, size, threads[part], offsets, of_part)
                )
        if origins is not None:
            self.assumptions.add("addresses depend on data: each index names another row")
        if opcode == "ATOMG":
            r.done_at += h100.L2_LATENCY
            r.write(instruction.operands[1], r.unknown())
        elif opcode == "LDG":
            r.done_at += self._latency(lowest, first, origins is not None)
            dtype = self._regions[lowest].dtype
            is_float = "float" in dtype or "complex" in dtype
            r.origin = DATA if is_float else self._to_all(threads, addresses)
            for word in range(max(size // 4, 1)):
                value = DOUBLE_ONE >> 32 * (word & 1) if dtype == "float64" else ONES.get(dtype, 0)
                value &= (1 << 8 * min(size, 4)) - 1
                r.write(following(instruction.operands[0], word), uniform(value))

    def _from_table(self, r: Registers, instruction: Instruction, size: int) -> None:
        """A module's own variable, such as the coefficients of a sine, has no known address."""
        self.assumptions.add("it reads memory that is no operand, which is taken to be in L1")
        r.done_at += h100.L1_LATENCY
        for word in range(max(size // 4, 1)):
            r.write(following(instruction.operands[0], word), r.unknown())

    def _latency(self, number: int, address: int, is_gathered: bool) -> int:
        """Judged by the first thread's address."""
        region, sector = self._regions[number], address // h100.SECTOR
        if (sector in self._loaded and not is_gathered) or (region.span <= _TINY and self._is_warm):
            return h100.L1_LATENCY
        self._loaded.add(sector)
        is_cached = region.span <= (h100.L2_BYTES // 2 if region.is_workspace else SMALL)
        return h100.L2_LATENCY if is_cached else h100.DRAM_LATENCY

    def _in_shared(
        self, r: Registers, instruction: Instruction, threads: Array, addresses: Array, size: int
    ) -> None:
        if addresses.max() + size > self._stride:
            if r.origin is None:
                raise Unwalkable(f"{instruction.opcode} is out of the bounds of shared memory")
            addresses = addresses % (self._stride - size) & -size
        cycles, least = bank_cycles(threads, addresses, size)
        self.cycles += cycles
        self.conflicts += cycles - least
        if instruction.opcode == "ATOMS":
            r.write(instruction.operands[0], r.unknown())
            return
        unit, of_address = min(size, 4), r.origin
        cells = self._shared.view(f"u{unit}")
        starts = addresses + threads // self._threads * self._stride
        for word in range(size // unit):
            at, r.origin = starts + 4 * word, of_address
            if instruction.opcode == "STS":
                value = r.read(following(instruction.operands[1], word))
                cells[at // unit] = self._of(threads, value)
                origin = 0 if r.origin is None else self._of(threads, r.origin)
                self._shared_origins[at // 4] = origin
                continue
            if (origins := self._shared_origins[at // 4]).any():
                r.depend_on(self._to_all(threads, origins))
            value = (
                cells[at // unit].view(f"i{unit}") if _is_signed(instruction) else cells[at // unit]
            )
            value = self._to_all(threads, value.astype(np.int64) & WORD)
            r.write(following(instruction.operands[0], word), value)

    def _in_local(
        self, r: Registers, instruction: Instruction, addresses: Array, size: int
    ) -> None:
        """Spilled words are kept as further registers. An array's elements count as data."""
        self._has_local_array |= size < 4 or bool((addresses != addresses[0]).any())
        for word in range(max(size // 4, 1)):
            slot, r.origin = f"local {addresses[0] + 4 * word}", None
            if instruction.opcode == "STL":
                r.write(slot, r.read(following(instruction.operands[1], word)))
            else:
                value = r.unknown() if self._has_local_array else r.read(slot)
                r.write(following(instruction.operands[0], word), value)


def _is_signed(instruction: Instruction) -> bool:
    return "S8" in instruction.modifiers or "S16" in instruction.modifiers


def bank_cycles(threads: Array, addresses: Array, size: int) -> tuple[int, int]:
    """The cycles of an access to shared memory, and what they would be without bank conflicts.

    A bank gives one word in a cycle, to any number of threads. Accesses of 8 bytes are served by
    half warps, and those of 16 bytes by quarters.
    """
    unit = max(size, 4)
    per_cycle = h100.BANKS * 4 // unit
    cells = np.unique(threads // per_cycle << 32 | addresses // unit)
    groups = cells >> 32
    in_banks = np.bincount(
        groups * per_cycle + cells % per_cycle, minlength=(groups[-1] + 1) * per_cycle
    )
    deepest = in_banks.reshape(-1, per_cycle).max(1)
    return int(deepest.sum()), int(np.count_nonzero(deepest))
