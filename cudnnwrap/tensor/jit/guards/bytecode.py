"""What each line of a function can read: globals, closed-over values, attributes and keys."""

import functools
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType

from cudnnwrap.tensor.jit.guards.allowed import OPCODES
from cudnnwrap.tensor.jit.guards.instructions import (
    CALLS,
    AccessPath,
    Instruction,
    OperandSite,
    find_consumer,
    instructions_of,
    path_at,
)
from cudnnwrap.tensor.jit.guards.reflection import Reflection, reflection_at


@dataclass
class LineSummary:
    """What the observer must know about one line of source."""

    paths: list[AccessPath] = field(default_factory=list)
    reflections: list[Reflection] = field(default_factory=list)
    compares_identity: bool = False
    """Whether it uses `is`, other than with a constant."""
    unsupported: str | None = None
    """What it does that the guards do not understand."""
    raising_branches: list[range] = field(default_factory=list)
    """The offsets of branches that always raise, such as an `assert`'s message. These are not
    summarized, so that they need no guards unless they run."""

    @functools.cached_property
    def sites(self) -> set[OperandSite]:
        return {path.site for path in self.paths if path.site}


@functools.lru_cache(maxsize=1024)
def summarize_lines(code: CodeType, code_id: int) -> dict[int | None, LineSummary]:
    """By line number. `code_id` is `id(code)`, since code objects of two files can be equal."""
    instructions, at = list(instructions_of(code)), 0
    lines = defaultdict[int | None, LineSummary](LineSummary)
    while at < len(instructions):
        first, previous = instructions[at], instructions[at - 1]
        path, end = path_at(instructions, at)
        line = lines[first.line]
        if first.op.startswith("POP_JUMP") and (stop := _end_of_raising_branch(instructions, at)):
            line.raising_branches.append(range(first.offset + 1, first.value))
            end = stop
        if not re.fullmatch(OPCODES, first.op):
            line.unsupported = f"the instruction {first.op}"
        elif first.op == "IMPORT_NAME" and instructions[at - 2].value != 0:  # the import's level
            line.unsupported = "a relative import"
        elif first.op == "IS_OP" and "CONST" not in previous.op:
            line.compares_identity = True
        elif path:
            if reflection := reflection_at(path, instructions, at, end):
                line.reflections.append(reflection)
            is_in_len = (previous.op, previous.value) == ("LOAD_GLOBAL", "len")
            if is_in_len and instructions[end].calls_with(1):
                path = path.then("__len__")  # so `len(array)` does not guard the elements
            line.paths.append(path._replace(site=_operand_site(instructions, at, end, code_id)))
        at = end
    return dict(lines)


def _end_of_raising_branch(code: list[Instruction], at: int) -> int | None:
    """The index of a jump's target, if what it skips stays on its line and always raises."""
    jump = code[at]
    branch = list(itertools.takewhile(lambda x: x.offset < jump.value, code[at + 1 :]))
    for x in branch:
        jumps_out = "JUMP" in x.op and not jump.offset < x.value < jump.value
        if jumps_out or x.line != jump.line or re.search("RETURN|YIELD|FOR_ITER", x.op):
            return None
    return at + 1 + len(branch) if branch and branch[-1].op == "RAISE_VARARGS" else None


def _operand_site(
    code: list[Instruction], start: int, end: int, code_id: int
) -> OperandSite | None:
    """The site of `code[start:end]`, if it goes straight into a call or a non-mutating operator."""
    at, _ = find_consumer(code, end)
    if code[at].op == "PRECALL":  # Python 3.11 runs the callee from the CALL that follows
        at += 1
    consumer = code[at]
    is_operator = consumer.op == "BINARY_OP" and not consumer.value.endswith("=")
    if is_operator or consumer.op in (*CALLS, "COMPARE_OP"):
        return OperandSite(code_id, consumer.offset, code[start].offset)
    return None
