"""Walks all the warps of some sample blocks through a kernel's code, in step."""

import operator
from collections import Counter
from collections.abc import Sequence

import numpy as np

from benchmarks.gpu_model import arithmetic, h100, memory
from benchmarks.gpu_model.launch import Launch
from benchmarks.gpu_model.memory import Memory, Unwalkable
from benchmarks.gpu_model.registers import WORD, ZERO, Array, Registers, is_predicate
from benchmarks.gpu_model.sass import INSTRUCTION_BYTES, Function, Instruction

_MOST_INSTRUCTIONS = 2_000_000
_JUMPS, _WAITS = {"BRA", "EXIT", "CALL", "RET"}, {"BAR", "BSYNC"}
_NO_EFFECT = set("NOP WARPSYNC YIELD DEPBAR ERRBAR CGAERRBAR CCTL ENDCOLLECTIVE BREAK".split())
_UNSUPPORTED = set("BRX JMX JMP BPT LD ST ATOM LDGSTS LDSM STSM HMMA IMMA HGMMA UTMALDG".split())
"""These jump, move memory or multiply matrices in ways that the model has no rules for."""
_STACK_POINTER = 0x28
"""Its offset in the constant bank, which starts with the sizes of the block and the grid."""


class Cut(Exception):
    """The blocks before `block` take another path than the rest, as where kernels share a launch."""

    def __init__(self, block: int) -> None:
        self.block = block


class Walk:
    """Runs the `blocks`, which are samples of those with `blockIdx.x` in `among`.

    Where threads part, those at the lowest address go first, so that they meet again.
    """

    def __init__(
        self, function: Function, launch: Launch, blocks: Sequence[int], among: range, is_warm: bool
    ) -> None:
        self.issued = Counter[str]()
        """Instructions of warps, by pipe."""
        self.clock = 0
        """The cycles of a block that has a multiprocessor to itself."""
        shared_bytes = function.shared_bytes + launch.shared_bytes
        self.memory = Memory(launch, len(blocks), shared_bytes, is_warm)
        self.assumptions = self.memory.assumptions
        self._function, self._among = function, among
        special, self._alive = _special_registers(launch, blocks)
        self._registers = Registers(_constants(function, launch), special)
        self._runnable: dict[int, Array] = {0: self._alive}
        self._waiting: dict[int, Array] = {}
        """Both have the threads that are at each position."""
        self._regions: dict[str, Array] = {}
        """The threads that will meet at each convergence barrier."""
        self._steps = 0

    def run(self) -> None:
        with np.errstate(all="ignore"):
            while self._runnable or self._waiting:
                group = self._runnable or self._waiting
                self._run_from(position := min(group), group.pop(position))

    def _run_from(self, position: int, threads: Array) -> None:
        """Until the threads jump, wait or meet others."""
        r, code = self._registers, self._function.code
        mask = None if np.array_equal(threads, self._alive) else threads
        numbers = np.flatnonzero(threads)
        warps = np.count_nonzero(threads.reshape(-1, h100.WARP).any(1))
        while True:
            instruction = code[position]
            position += 1
            self._issue(instruction, warps)
            r.mask, r.origin = mask, None
            if instruction.opcode in _JUMPS:
                return self._jump(instruction, position, threads)
            if instruction.opcode in _WAITS:
                if self._must_wait(instruction):
                    return _add(self._waiting, position, threads)
                if position in self._waiting:
                    return _add(self._runnable, position, threads | self._waiting.pop(position))
            elif instruction.opcode == "BSSY":
                self._regions[instruction.operands[0]] = threads
            elif not instruction.guard:
                self._execute(instruction, numbers, warps)
            elif (guard := self._guard(instruction, threads)).all():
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
        self.clock = max([self.clock + 1, *(ready.get(x, 0) for x in instruction.registers)])

    def _guard(self, instruction: Instruction, threads: Array) -> Array:
        assert instruction.guard
        r = self._registers
        guard = r.read(instruction.guard)
        if instruction.opcode in memory.GLOBAL:
            self._note_data(threads)
            r.origin = None  # the addresses themselves may be known
        elif r.origin is not None and not guard.all() and instruction.registers[1:]:
            # Whether it is skipped depends on data, and so does its result in either case.
            if (target := instruction.registers[1]) == instruction.operands[0]:
                r.done_at = r.ready.get(target, 0)
                r.write(target, r.read(target))
        return guard

    def _note_data(self, threads: Array) -> None:
        if (origin := self._registers.origin) is not None and (threads & (origin != 0)).any():
            self.assumptions.add("branches depend on data: floats are 1, and integers 0")

    def _execute(self, instruction: Instruction, threads: Array, warps: int) -> None:
        r, opcode = self._registers, instruction.opcode
        if opcode in memory.OPCODES:
            r.done_at = self.clock
            self.memory.access(r, instruction, threads)
        elif opcode in _UNSUPPORTED:
            raise Unwalkable(f"it has no rule for {opcode}")
        elif opcode == "MEMBAR":
            self.clock += h100.L2_LATENCY
        elif opcode not in _NO_EFFECT:
            if opcode.endswith("ISETP"):
                self._look_for_cut(instruction)
            self.memory.cycles += warps * (opcode == "SHFL")
            r.done_at = self.clock + h100.latency(opcode)
            if not arithmetic.execute(r, instruction):
                self.assumptions.add(f"there is no rule for {opcode}: its result counts as data")

    def _look_for_cut(self, instruction: Instruction) -> None:
        r, (test, *_), (a, b) = self._registers, instruction.modifiers, instruction.operands[2:4]
        if r.values.get(a) is r.special["SR_CTAID.X"] and test in ("LT", "GE", "LE", "GT"):
            bound = r.read(b)
            cut = int(bound[0]) + (test in ("LE", "GT"))
            if len(bound) == 1 and r.origin is None and cut in self._among[1:]:
                raise Cut(cut)

    def _must_wait(self, instruction: Instruction) -> bool:
        if instruction.opcode == "BAR":
            self.clock += h100.BARRIER_LATENCY * (not self._runnable)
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
        self.clock += h100.BRANCH_LATENCY
        _add(self._runnable, following, threads & ~taken)
        if opcode == "EXIT":
            self._alive = self._alive & ~taken
        elif opcode == "RET":
            addresses = r.read(operands[-2])
            for address in np.unique(np.broadcast_to(addresses, taken.shape)[taken]).tolist():
                _add(self._runnable, address // INSTRUCTION_BYTES, taken & (addresses == address))
        elif (label := operands[-1].strip("`()")) in self._function.labels:
            _add(self._runnable, self._function.labels[label], taken)
        elif taken.any():
            raise Unwalkable(f"it calls {label}, which is outside the kernel")


def _add(groups: dict[int, Array], position: int, threads: Array) -> None:
    if threads.any():
        groups[position] = operator.or_(groups.get(position, False), threads)


def _special_registers(launch: Launch, blocks: Sequence[int]) -> tuple[dict[str, Array], Array]:
    """Also which threads exist, since a block's last warp may not be full."""
    padded = -(-launch.threads // h100.WARP) * h100.WARP
    threads = np.tile(np.arange(padded), len(blocks))
    special = {"SRZ": ZERO, "SR_CgaCtaId": ZERO, "SR_LANEID": threads % h100.WARP}
    special["SR_LTMASK"] = (1 << special["SR_LANEID"]) - 1
    of_threads = np.unravel_index(threads % launch.threads, launch.block, order="F")
    of_blocks = np.unravel_index(np.repeat(blocks, padded), launch.grid, order="F")
    for axis, thread, block in zip("XYZ", of_threads, of_blocks):
        special[f"SR_TID.{axis}"], special[f"SR_CTAID.{axis}"] = thread.copy(), block.copy()
    return special, threads < launch.threads


def _constants(function: Function, launch: Launch) -> dict[int, int]:
    words = {4 * number: size for number, size in enumerate((*launch.block, *launch.grid))}
    words[_STACK_POINTER] = 1 << 20
    for (offset, size), bits in zip(function.parameters, launch.arguments, strict=True):
        bits = (bits & (1 << 8 * size) - 1) << 8 * (offset & 3)
        for word in range(offset & ~3, offset + size, 4):
            words[word], bits = words.get(word, 0) | bits & WORD, bits >> 32
    return words
