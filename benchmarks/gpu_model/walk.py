"""Walks all the warps of some sample blocks through a kernel's code, in step."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from benchmarks.gpu_model import arithmetic, h100, memory
from benchmarks.gpu_model.cubin import Binary
from benchmarks.gpu_model.launch import Launch
from benchmarks.gpu_model.memory import Memory, Unwalkable
from benchmarks.gpu_model.registers import WORD, ZERO, Array, Registers, is_predicate
from benchmarks.gpu_model.sass import INSTRUCTION_BYTES, Code, Instruction

_MOST_INSTRUCTIONS = 2_000_000
_JUMPS, _WAITS = {"BRA", "EXIT", "CALL", "RET"}, {"BAR", "BSYNC"}
_NO_EFFECT = re.compile("NOP|WARPSYNC|YIELD|DEPBAR|ERRBAR|CGAERRBAR|CCTL|ENDCOLLECTIVE|BREAK")
_UNSUPPORTED = re.compile("BRX|JMX|JMP|BPT|LD|ST|ATOM|LDGSTS|LDSM|STSM|.*MMA|UTMA.*|UBLK.*")
"""These jump, move memory or multiply matrices in ways that the model has no rules for."""
_STACK_POINTER = 0x28
"""Its offset in the constant bank, which starts with the sizes of the block and the grid."""


class Cut(Exception):
    """The blocks before `block` take a path of their own, as where kernels share a launch."""

    def __init__(self, block: int) -> None:
        self.block = block


class Walk:
    """Runs the `blocks`, which are samples of those with `blockIdx.x` in `among`.

    Where threads part, those at the lowest address go first, so that they meet again.
    """

    def __init__(
        self, binary: Binary, code: Code, launch: Launch, blocks: Sequence[int], among: range
    ) -> None:
        self.issued = Counter[str]()
        """Instructions of warps, by pipe."""
        self.cycles = np.zeros((len(blocks), launch.warps), np.int64)
        """What each warp of each block takes, if it never waits for its turn."""
        self.memory = Memory(launch, len(blocks), binary)
        self.assumptions = self.memory.assumptions
        self._code, self._among = code, among
        special, self._alive = _special_registers(launch, blocks)
        self._registers = Registers(_constants(binary, launch), special)
        self._runnable: dict[int, Array] = {0: self._alive}
        self._waiting: dict[int, Array] = {}
        """Both have the threads that are at each position."""
        self._regions: dict[str, Array] = {}
        """The threads that will meet at each convergence barrier."""
        self._steps = self._clock = 0

    def run(self) -> None:
        with np.errstate(all="ignore"):
            while self._runnable or self._waiting:
                group = self._runnable or self._waiting
                position, start = min(group), self._clock
                threads = group.pop(position)
                warps = threads.reshape(*self.cycles.shape, h100.WARP).any(2)
                if self._code.instructions[position - 1].opcode == "BAR":
                    latest = self.cycles.max(1, keepdims=True)
                    self.cycles = np.where(warps, latest + h100.BARRIER_LATENCY, self.cycles)
                self._run_from(position, threads, int(warps.sum()))
                self.cycles[warps] += self._clock - start

    def _run_from(self, position: int, threads: Array, warps: int) -> None:
        """Until the threads jump, wait or meet others."""
        r, code = self._registers, self._code.instructions
        mask = None if np.array_equal(threads, self._alive) else threads
        numbers = np.flatnonzero(threads)
        while True:
            instruction = code[position]
            position += 1
            self._issue(instruction, warps)
            r.mask, r.origin = mask, None
            if instruction.opcode in _JUMPS:
                return self._jump(instruction, position, threads)
            if instruction.opcode in _WAITS:
                group = self._waiting if self._must_wait(instruction) else self._runnable
                return _add(group, position, threads | self._waiting.pop(position, False))
            if instruction.opcode == "BSSY":
                self._regions[instruction.operands[0]] = threads
            elif not instruction.guard or (guard := self._guard(instruction, threads)).all():
                self._execute(instruction, numbers, warps)
            elif (chosen := guard & threads).any():
                r.mask = chosen
                self._execute(instruction, np.flatnonzero(chosen), warps)
            if position in self._runnable:
                return _add(self._runnable, position, threads)

    def _issue(self, instruction: Instruction, warps: int) -> None:
        opcode, ready = instruction.opcode, self._registers.ready
        self._steps += 1
        if self._steps > _MOST_INSTRUCTIONS:
            raise Unwalkable(f"a block runs more than {_MOST_INSTRUCTIONS:,} instructions")
        self.issued["issue"] += warps
        if pipe := h100.PIPE_OF.get(opcode):
            is_double = opcode == "IMAD" and instruction.modifiers[:1] in (("WIDE",), ("HI",))
            self.issued[pipe] += warps << is_double
        self._clock = max([self._clock + 1, *(ready.get(x, 0) for x in instruction.registers)])

    def _guard(self, instruction: Instruction, threads: Array) -> Array:
        assert instruction.guard
        r = self._registers
        guard = r.read(instruction.guard)
        if instruction.opcode in memory.OPCODES:
            self._note_data(threads)
            r.origin = None  # the addresses themselves may be known
        elif r.origin is not None and not guard.all() and instruction.operands:
            # Whether it is skipped depends on data, and so does its result in either case.
            target = instruction.operands[0]
            r.done_at = r.ready.get(target, 0)
            r.write(target, r.read(target))
        return guard

    def _note_data(self, threads: Array) -> None:
        if (origin := self._registers.origin) is not None and (threads & (origin != 0)).any():
            self.assumptions.add("branches depend on data: floats are 1, and integers 0")

    def _execute(self, instruction: Instruction, threads: Array, warps: int) -> None:
        r, opcode = self._registers, instruction.opcode
        if opcode in memory.OPCODES:
            r.done_at = self._clock
            self.memory.access(r, instruction, threads)
        elif _UNSUPPORTED.fullmatch(opcode):
            raise Unwalkable(f"it has no rule for {opcode}")
        elif opcode == "MEMBAR":
            self._clock += h100.L2_LATENCY
        elif not _NO_EFFECT.fullmatch(opcode):
            if opcode.endswith("ISETP"):
                self._look_for_cut(instruction)
            self.memory.cycles += warps * (opcode == "SHFL")
            r.done_at = self._clock + h100.latency(opcode)
            if not arithmetic.execute(r, instruction):
                self.assumptions.add(f"there is no rule for {opcode}: its result counts as data")

    def _look_for_cut(self, instruction: Instruction) -> None:
        """Raises if a comparison of `blockIdx.x` with a constant divides the sampled range."""
        r, (test, *_) = self._registers, instruction.modifiers
        for index, other in itertools.permutations(instruction.operands[2:4]):
            if r.values.get(index) is r.special["SR_CTAID.X"] and len(bound := r.read(other)) == 1:
                is_inclusive = (test in ("LE", "GT")) == (index == instruction.operands[2])
                for offset in (0, 1) if test in ("EQ", "NE") else (is_inclusive,):
                    if (cut := int(bound[0]) + offset) in self._among[1:]:
                        raise Cut(cut)

    def _must_wait(self, instruction: Instruction) -> bool:
        if instruction.opcode == "BAR":
            return bool(self._runnable)
        region = self._regions[instruction.operands[0]]
        return any((region & others).any() for others in self._runnable.values())

    def _jump(self, instruction: Instruction, following: int, threads: Array) -> None:
        r, opcode, operands = self._registers, instruction.opcode, instruction.operands
        conditions = [x for x in (instruction.guard, *operands) if x and is_predicate(x)]
        taken = threads
        for condition in conditions:
            taken = taken & r.read(condition)
        if {"DIV", "CONV"} & {*instruction.modifiers}:  # a warp that reaches these is whole
            taken = taken & ("CONV" in instruction.modifiers)
        self._note_data(threads)
        self._clock += h100.BRANCH_LATENCY
        _add(self._runnable, following, threads & ~taken)
        if opcode == "EXIT":
            self._alive = self._alive & ~taken
        elif opcode == "RET":
            addresses = r.read(operands[-2])
            for address in np.unique(np.broadcast_to(addresses, taken.shape)[taken]).tolist():
                _add(self._runnable, address // INSTRUCTION_BYTES, taken & (addresses == address))
        elif "ABS" not in instruction.modifiers:
            target = int(operands[-1], 16) - self._code.address
            _add(self._runnable, target // INSTRUCTION_BYTES, taken)
        elif taken.any():
            raise Unwalkable("it calls a function outside the kernel")


def _add(groups: dict[int, Array], position: int, threads: Array) -> None:
    if threads.any():
        groups[position] = threads | groups.get(position, False)


def _special_registers(launch: Launch, blocks: Sequence[int]) -> tuple[dict[str, Array], Array]:
    """Also which threads exist, since a block's last warp may not be full."""
    padded = launch.warps * h100.WARP
    threads = np.tile(np.arange(padded), len(blocks))
    special = {"SRZ": ZERO, "SR_CgaCtaId": ZERO, "SR_LANEID": threads % h100.WARP}
    special["SR_LTMASK"] = (1 << special["SR_LANEID"]) - 1
    of_threads = np.unravel_index(threads % launch.threads, launch.block, order="F")
    of_blocks = np.unravel_index(np.repeat(blocks, padded), launch.grid, order="F")
    for axis, thread, block in zip("XYZ", of_threads, of_blocks):
        special[f"SR_TID.{axis}"], special[f"SR_CTAID.{axis}"] = thread.copy(), block.copy()
    return special, threads < launch.threads


def _constants(binary: Binary, launch: Launch) -> dict[int, int]:
    words = {4 * number: size for number, size in enumerate((*launch.block, *launch.grid))}
    words[_STACK_POINTER] = 1 << 20
    for (offset, size), bits in zip(binary.parameters, launch.arguments, strict=True):
        bits = (bits & (1 << 8 * size) - 1) << 8 * (offset & 3)
        for word in range(offset & ~3, offset + size, 4):
            words[word], bits = words.get(word, 0) | bits & WORD, bits >> 32
    return words
