"""What each line of a function's code names: globals, closed-over values, attributes and keys."""

import dis
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from cudnnwrap.tensor.jit.guards.allowed import OPCODES, REFLECTIVE_ATTRIBUTES, REFLECTIVE_BUILTINS

Steps = tuple[str | tuple[Any], ...]
"""What is taken from a value in turn: a string is an attribute, and a tuple holds a key."""
Site = tuple[int, int, int]
"""The id of a code object, the offset of a call or operator, and that of one of its operands."""

_ROOTS = {
    "GLOBAL": "global",
    "DEREF": "cell",
    "FAST": "local",
    "CONST": "constant",
    "SMALL_INT": "constant",
    "COMMON_CONSTANT": "common",
}
_ATTRIBUTES = re.compile(r"\w+_ATTR|LOAD_METHOD|IMPORT_FROM")
_ENDS_EXPRESSION = re.compile("BACKWARD|FOR_ITER|RETURN|RAISE|SEND|YIELD|STORE")
_DOTTED_FIELD = re.compile(r"{(\[[^]]*]|[^:}[])*\.")  # of a format string, as in "{0.width}"
_CALLS = "PRECALL", "CALL", "CALL_KW"


class Path(NamedTuple):
    """An expression such as `config["model"].width`."""

    root: str
    """Where it starts: one of the values of _ROOTS, "module", or "stack" for any other value."""
    name: Any
    steps: Steps = ()
    site: Site | None = None


class Reflection(NamedTuple):
    """A use of `getattr`, `id` or their kin."""

    function: str
    arguments: Sequence[Path | None] = ()
    """Each is None unless it is known as the line starts."""
    variables: set[str] | None = None
    """The locals that the arguments come from, if that is known."""


@dataclass
class Line:
    paths: list[Path] = field(default_factory=list)
    reflection: list[Reflection] = field(default_factory=list)
    compares_identity: bool = False
    unknown: str | None = None
    failures: list[range] = field(default_factory=list)
    """The offsets of branches that can only raise, as those of `assert`. They are left out."""


class _Instruction(NamedTuple):
    op: str
    value: Any
    effect: int
    """On the depth of the stack."""
    line: int | None
    offset: int
    is_target: bool


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """With the differences between Python's versions taken out."""
    is_target = False
    for x in dis.get_instructions(code):
        is_target = is_target or x.is_jump_target
        if x.opname in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"):
            continue
        op = re.sub("_BORROW|_CHECK$", "", x.opname)
        parts = [(op, x.argval, dis.stack_effect(x.opcode, x.arg, jump=False))]
        if len(pair := re.findall("(?:LOAD|STORE)_FAST", op)) == 2:
            parts = [(one, name, 1 if "LOAD" in one else -1) for one, name in zip(pair, x.argval)]
        elif op == "BINARY_OP":
            parts = [("BINARY_SUBSCR" if x.argrepr == "[]" else op, x.argrepr, -1)]
        for part in parts:
            yield _Instruction(*part, x.positions and x.positions.lineno, x.offset, is_target)
            is_target = False


def _path(code: list[_Instruction], at: int) -> tuple[Path | None, int]:
    """The path that starts at an instruction, if any does, and where it ends."""
    op, value = code[at][:2]
    action, _, place = op.partition("_")
    if _ATTRIBUTES.fullmatch(op):
        path = Path("stack", None, (value,))
    elif place in _ROOTS and action in ("LOAD", "STORE", "DELETE"):
        path = Path(_ROOTS[place], value)
    else:
        return Path("module", value) if op == "IMPORT_NAME" else None, at + 1
    while action == "LOAD" and not (after := code[at + 1]).is_target:
        is_key = after.op in ("LOAD_CONST", "LOAD_SMALL_INT") and type(after.value) in (str, int)
        if after.op in ("LOAD_ATTR", "LOAD_METHOD"):
            path, at = path._replace(steps=(*path.steps, after.value)), at + 1
        elif is_key and code[at + 2].op == "BINARY_SUBSCR" and not code[at + 2].is_target:
            path, at = path._replace(steps=(*path.steps, (after.value,))), at + 2
        else:
            break
    return path, at + 1


def _consumer(code: list[_Instruction], at: int) -> tuple[int, list[int]]:
    """What takes the value that is on top of the stack at `at`, and where each value above ends."""
    ends: list[int] = []
    while (depth := len(ends) + code[at].effect) > 0 and not _ENDS_EXPRESSION.search(
        op := code[at].op
    ):
        if op.startswith(("POP_", "JUMP_IF")):  # either branch leaves the stack as deep
            del ends[depth:]
        else:
            ends[depth - 1 :] = [at + 1] * max(depth - len(ends), 1)
        target, at = code[at].value if op == "JUMP_FORWARD" else 0, at + 1
        while code[at].offset < target:
            at += 1
    return at, ends


def _calls(instruction: _Instruction, arguments: int) -> bool:
    """Whether it calls the value that lies beneath as many others, rather than pass it on."""
    return instruction.op in ("PRECALL", "CALL") and instruction.value == arguments


def _if_unchanged(path: Path | None, code: list[_Instruction], start: int, end: int) -> Path | None:
    """The path, unless what the line at `start` does before `end` may change its value."""
    earlier = [x for x in code[:end] if x.line == code[start].line]
    is_stored = path and any(x.op.startswith("STORE") and x.value == path.name for x in earlier)
    is_shared = path and (path.steps or path.root in ("cell", "global"))
    may_change = is_shared and any(x.op in _CALLS for x in earlier)
    return None if is_stored or may_change else path


def _reflection(path: Path, code: list[_Instruction], start: int, end: int) -> Reflection | None:
    found = [step for step in path.steps if step in REFLECTIVE_ATTRIBUTES]
    if found == ["__dict__"]:
        owner = path._replace(steps=path.steps[: path.steps.index("__dict__")])
        return Reflection("vars", [_if_unchanged(owner, code, start, end)])
    if path.root == "global" and path.name in REFLECTIVE_BUILTINS and not path.steps:
        found = [path.name]
    if not found or (path.root == "constant" and not _DOTTED_FIELD.search(str(path.name))):
        return None
    call, ends = _consumer(code, end)
    if not _calls(code[call], len(ends)) or path.steps[-1:] not in ((), tuple(found)):
        return Reflection(str(found[0]))
    arguments = []
    for first, last in zip([end, *ends], ends):
        argument, stop = _path(code, first)
        arguments.append(_if_unchanged(argument if stop == last else None, code, start, call))
    loads = [Path("local", x.value) for x in code[end:call] if x.op in ("LOAD_FAST", "LOAD_DEREF")]
    is_known = all(_if_unchanged(x, code, start, call) for x in loads)
    return Reflection(str(found[0]), arguments, {x.name for x in loads} if is_known else None)


@functools.lru_cache(maxsize=1024)
def lines_of(code: CodeType, identity: int) -> dict[int | None, Line]:
    """By number. `identity` is the id of the code, since equal code may lie in two files."""
    instructions, at = list(_instructions(code)), 0
    lines = defaultdict[int | None, Line](Line)
    while at < len(instructions):
        first, (path, end) = instructions[at], _path(instructions, at)
        line = lines[first.line]
        if first.op.startswith("POP_JUMP") and (stop := _end_of_failure(instructions, at)):
            line.failures.append(range(first.offset + 1, first.value))
            end = stop
        if not re.fullmatch(OPCODES, first.op):
            line.unknown = f"the instruction {first.op}"
        elif first.op == "IMPORT_NAME" and instructions[at - 2].value != 0:
            line.unknown = "a relative import"
        elif first.op == "IS_OP" and "CONST" not in instructions[at - 1].op:
            line.compares_identity = True
        elif path:
            line.reflection += filter(None, [_reflection(path, instructions, at, end)])
            callee = instructions[at - 1]
            if callee[:2] == ("LOAD_GLOBAL", "len") and _calls(instructions[end], 1):
                path = path._replace(steps=(*path.steps, "__len__"))
            line.paths.append(path._replace(site=_site(instructions, at, end, identity)))
        at = end
    return dict(lines)


def _end_of_failure(code: list[_Instruction], at: int) -> int | None:
    """Where a jump leads, if all that it passes is on its own line and ends by raising."""
    jump = code[at]
    branch = list(itertools.takewhile(lambda x: x.offset < jump.value, code[at + 1 :]))
    for x in branch:
        leaves = "JUMP" in x.op and not jump.offset < x.value < jump.value
        if leaves or x.line != jump.line or re.search("RETURN|YIELD|FOR_ITER", x.op):
            return None
    return at + 1 + len(branch) if branch and branch[-1].op == "RAISE_VARARGS" else None


def _site(code: list[_Instruction], start: int, end: int, identity: int) -> Site | None:
    """Where the value goes straight into a call, or into an operator that is not in place."""
    at = _consumer(code, end)[0]
    at += code[at].op == "PRECALL"
    is_operator = code[at].op == "BINARY_OP" and not code[at].value.endswith("=")
    is_operand = is_operator or code[at].op in (*_CALLS, "COMPARE_OP")
    return (identity, code[at].offset, code[start].offset) if is_operand else None
