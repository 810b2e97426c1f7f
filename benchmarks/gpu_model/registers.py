"""The registers of the threads that are walked. Each is an array, with an element for each thread.

A value that is the same in all threads has one element. Each value also has an *origin*: None if it
is known, and otherwise an array that is not 0 in the threads where it depends on the kernel's data.
For an integer that was loaded, the origin is its address, so that equal indices can be told.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Origin = Array | None
WORD = 0xFFFFFFFF


@functools.cache
def uniform(value: int) -> Array:
    return np.array([value], np.int64)


ZERO, DATA = uniform(0), uniform(1)
"""`DATA` is the origin of all that is not an integer from memory."""
TRUE, FALSE = np.array([True]), np.array([False])


def signed(word: Array) -> Array:
    return (word ^ 0x80000000) - 0x80000000


def is_predicate(operand: str) -> bool:
    return operand.lstrip("!U").startswith("P")


@functools.cache
def following(register: str, count: int = 1) -> str:
    """R6 for R4 and 2. For a word of the constant bank, it is a later word."""
    if found := re.fullmatch(r"(U?R)(\d+)", register):
        return f"{found[1]}{int(found[2]) + count}"
    return f"{register[:-1]}+{4 * count:#x}]" if register.endswith("]") else register


class Registers:
    """An instruction reads its operands here, and what it then writes has their origin."""

    def __init__(self, constants: dict[int, int], special: dict[str, Array]) -> None:
        self.constants, self.special = constants, special
        """The words of the constant bank by their offsets, and registers such as SR_TID.X."""
        self.values: dict[str, Array] = {"RZ": ZERO, "URZ": ZERO, "PT": TRUE, "UPT": TRUE}
        self.origins: dict[str, Array] = {}
        self.ready: dict[str, int] = {}
        """The cycle at which each register's value arrives."""
        self.mask: Array | None = None
        """The threads that run this instruction. None is all that have not exited."""
        self.origin: Origin = None
        """Of what this instruction has read."""
        self.done_at = 0
        """The cycle at which this instruction's results arrive."""

    def read(self, operand: str) -> Array:
        """A word or a predicate. A negated word has 33 bits, so that a sum's carry is right."""
        value = self.values.get(operand)
        if value is None:
            return _reader(operand)(self)
        if (origin := self.origins.get(operand)) is not None:
            self.depend_on(origin)
        return value

    def read_pair(self, operand: str) -> Array:
        """The 64 bits of a register and the next, or an immediate with its sign extended."""
        if operand[0] == "-" and operand[1] != "0":
            return -self.read_pair(operand[1:])
        if operand[0] in "-0":
            return signed(self.read(operand))
        pair: Array = self.read(operand) | self.read(following(operand)) << 32
        return pair

    def read_float(self, operand: str) -> Array:
        name = operand.lstrip("-").strip("|")
        if name[0] not in "RUc":
            return np.array([float(re.sub("[QS]NAN", "NAN", operand))], np.float32)
        value = self.read(name).astype(np.uint32).view(np.float32)
        value = abs(value) if "|" in operand else value
        return -value if operand[0] == "-" else value

    def address(self, terms: str) -> Array:
        """The sum in a pair of brackets, such as `R2.64+UR4+0x10` or `R3.X4`."""
        total = ZERO
        for term in terms.split("+"):
            name, _, suffix = term.partition(".")
            if suffix == "64" or name[0] in "-0":
                total = total + self.read_pair(name)
            else:
                total = total + self.read(name) * (int(suffix[1:]) if suffix[:1] == "X" else 1)
        return total

    def depend_on(self, origin: Origin) -> None:
        if self.origin is None or self.origin is DATA:
            self.origin = self.origin if origin is None else origin
        elif origin is not None and origin is not self.origin and origin is not DATA:
            self.origin = np.maximum(self.origin, origin)

    def write(self, register: str, value: Array) -> None:
        if register[-1] in "ZT":
            return
        origin, mask = self.origin, self.mask
        if mask is not None and (old := self.values.get(register)) is not None:
            value = value if value is old else np.where(mask, value, old)
            if (old_origin := self.origins.get(register)) is not origin:
                both = (ZERO if x is None else x for x in (origin, old_origin))
                origin = np.where(mask, *both)
        self.values[register], self.ready[register] = value, self.done_at
        if origin is None:
            self.origins.pop(register, None)
        else:
            self.origins[register] = origin

    def write_word(self, register: str, value: Array) -> None:
        self.write(register, value & WORD)

    def write_pair(self, register: str, value: Array) -> None:
        self.write_word(register, value)
        self.write_word(following(register), value >> 32)

    def unknown(self, value: Array = ZERO) -> Array:
        """A value that stands in for one that cannot be seen."""
        self.depend_on(DATA)
        return value


@functools.cache
def _reader(operand: str) -> Callable[[Registers], Array]:
    """How to read an operand that is not simply the name of a register with a value."""
    rest = operand[1:]
    if re.fullmatch(r"-?0x[0-9a-f]+", operand):
        value = uniform(int(operand, 16) & WORD)
        return lambda _: value
    if operand[0] == "!":
        return lambda r: ~r.read(rest)
    if operand[0] == "~":
        return lambda r: r.read(rest) ^ WORD
    if operand[0] == "-":
        return lambda r: (r.read(rest) ^ WORD) + 1
    if found := re.fullmatch(r"c\[0x0\]\[(.*)\]", operand):
        return lambda r: _constant(r, r.address(found[1]))
    if operand.startswith("SR"):
        return lambda r: r.special[operand] if operand in r.special else r.unknown()
    if re.fullmatch(r"U?[RP]\d+", operand):  # never written, so its value cannot matter
        return lambda _: FALSE if is_predicate(operand) else ZERO
    return lambda r: r.unknown()


def _constant(registers: Registers, offsets: Array) -> Array:
    """Parameters of less than a word are at offsets that are no multiple of 4."""
    words = [registers.constants.get(at & ~3, 0) >> 8 * (at & 3) for at in offsets.tolist()]
    return np.array(words, np.int64)
