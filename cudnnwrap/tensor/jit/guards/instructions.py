"""Bytecode in one form for all versions of Python, and the expressions that can be read from it."""

import dis
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

CALLS = "PRECALL", "CALL", "CALL_KW"
_ROOTS = {
    "GLOBAL": "global",
    "DEREF": "cell",
    "FAST": "local",
    "CONST": "constant",
    "SMALL_INT": "constant",
    "COMMON_CONSTANT": "common",
}
"""The root of an access path, by what follows LOAD_, STORE_ or DELETE_ in an opcode's name."""
_ATTRIBUTE_OPS = re.compile(r"\w+_ATTR|LOAD_METHOD|IMPORT_FROM")
_ENDS_EXPRESSION = re.compile("BACKWARD|FOR_ITER|RETURN|RAISE|SEND|YIELD|STORE")

Accesses = tuple[str | tuple[Any], ...]
"""Lookups in order. A string is an attribute, and a tuple of one holds a constant key."""


class OperandSite(NamedTuple):
    """A place where a value is passed straight to a call or an operator."""

    code_id: int
    consumer: int
    """The offset of the call or operator."""
    operand: int
    """The offset at which the operand's expression starts."""


class AccessPath(NamedTuple):
    """An expression such as `config["model"].width`, which TorchDynamo calls a source."""

    root: str
    """One of the values of _ROOTS, "module" for an import, or "stack" for any computed value."""
    name: Any
    """The name of the root, or a constant's value."""
    accesses: Accesses = ()
    site: OperandSite | None = None

    def then(self, access: str | tuple[Any]) -> "AccessPath":
        return self._replace(accesses=(*self.accesses, access))


class Instruction(NamedTuple):
    op: str
    value: Any
    stack_effect: int
    line: int | None
    offset: int
    is_jump_target: bool

    def calls_with(self, arguments: int) -> bool:
        """Whether it is a call with exactly that many arguments."""
        return self.op in ("PRECALL", "CALL") and self.value == arguments


def instructions_of(code: CodeType) -> Iterator[Instruction]:
    """Drop no-ops, split superinstructions, and give variants of an opcode one name."""
    is_target = False
    for raw in dis.get_instructions(code):
        is_target = is_target or raw.is_jump_target
        if raw.opname in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"):
            continue
        op = re.sub("_BORROW|_CHECK$", "", raw.opname)
        halves = re.findall("(?:LOAD|STORE)_FAST", op)
        if len(halves) == 2:  # such as STORE_FAST_LOAD_FAST
            parts = [(x, name, 1 if "LOAD" in x else -1) for x, name in zip(halves, raw.argval)]
        elif op == "BINARY_OP":
            parts = [("BINARY_SUBSCR" if raw.argrepr == "[]" else op, raw.argrepr, -1)]
        else:
            parts = [(op, raw.argval, dis.stack_effect(raw.opcode, raw.arg, jump=False))]
        line = raw.positions.lineno if raw.positions else None
        for part in parts:
            yield Instruction(*part, line, raw.offset, is_target)
            is_target = False


def path_at(code: list[Instruction], at: int) -> tuple[AccessPath | None, int]:
    """The longest access path that starts at index `at`, if any, and the index after it."""
    op, value = code[at].op, code[at].value
    action, _, place = op.partition("_")
    if _ATTRIBUTE_OPS.fullmatch(op):
        path = AccessPath("stack", None, (value,))
    elif place in _ROOTS and action in ("LOAD", "STORE", "DELETE"):
        path = AccessPath(_ROOTS[place], value)
    elif op == "IMPORT_NAME":
        return AccessPath("module", value), at + 1
    else:
        return None, at + 1
    end = at + 1
    # A jump target ends the path, since another branch may arrive there with another value.
    while action == "LOAD" and not code[end].is_jump_target:
        after = code[end]
        is_key = after.op in ("LOAD_CONST", "LOAD_SMALL_INT") and type(after.value) in (str, int)
        if after.op in ("LOAD_ATTR", "LOAD_METHOD"):
            path, end = path.then(after.value), end + 1
        elif is_key and code[end + 1].op == "BINARY_SUBSCR" and not code[end + 1].is_jump_target:
            path, end = path.then((after.value,)), end + 2
        else:
            break
    return path, end


def find_consumer(code: list[Instruction], at: int) -> tuple[int, list[int]]:
    """Find the instruction that pops the value which is on top of the stack before index `at`.

    Gives its index and, for each value that is pushed in between, the index at which that value's
    expression ends. If the first value is a function, the others are its arguments.
    """
    ends: list[int] = []
    while True:
        instruction = code[at]
        depth = len(ends) + instruction.stack_effect  # how many values are above ours afterwards
        if depth <= 0 or _ENDS_EXPRESSION.search(instruction.op):
            return at, ends
        at += 1
        if instruction.op.startswith(("POP_", "JUMP_IF")):  # both branches leave the same depth
            del ends[depth:]
        else:  # it has replaced the top value, or pushed new ones
            ends[depth - 1 :] = [at] * max(depth - len(ends), 1)
        if instruction.op == "JUMP_FORWARD":  # skip the `else` of a conditional expression
            while code[at].offset < instruction.value:
                at += 1
