"""Uses of `getattr`, `vars`, `id` and the like, which read more than the code names."""

import inspect
import re
from collections.abc import Sequence
from types import FrameType, MemberDescriptorType
from typing import Any, NamedTuple

from cudnnwrap.tensor.jit.guards.allowed import REFLECTIVE_ATTRIBUTES, REFLECTIVE_BUILTINS
from cudnnwrap.tensor.jit.guards.guard_set import MISSING
from cudnnwrap.tensor.jit.guards.instructions import (
    CALLS,
    AccessPath,
    Instruction,
    find_consumer,
    path_at,
)

_DOTTED_FIELD = re.compile(r"{(\[[^]]*]|[^:}[])*\.")  # of a format string, as in "{0.width}"


class Reflection(NamedTuple):
    """One such use."""

    function: str
    arguments: Sequence[AccessPath | None] = ()
    """Each is None unless its value can be looked up before the line runs."""
    variables: set[str] | None = None
    """The local variables that the arguments are computed from, if that is known."""


def reflection_at(
    path: AccessPath, code: list[Instruction], start: int, end: int
) -> Reflection | None:
    """The reflection that `path`, which is `code[start:end]`, performs, if any."""
    names = [access for access in path.accesses if access in REFLECTIVE_ATTRIBUTES]
    if names == ["__dict__"]:
        owner = path._replace(accesses=path.accesses[: path.accesses.index("__dict__")])
        return Reflection("vars", [_if_unchanged(owner, code, start, end)])
    if path.root == "global" and path.name in REFLECTIVE_BUILTINS and not path.accesses:
        names = [path.name]
    if not names:
        return None
    if path.root == "constant" and not _DOTTED_FIELD.search(str(path.name)):
        return None  # a format string that reads no attribute

    function = str(names[0])
    call, ends = find_consumer(code, end)
    ends_in_function = path.accesses[-1:] in ((), tuple(names))
    if not (ends_in_function and code[call].calls_with(len(ends))):
        return Reflection(function)  # it is passed on, so its arguments may be anything
    arguments = []
    for first, last in zip([end, *ends], ends):
        argument, stop = path_at(code, first)
        arguments.append(_if_unchanged(argument, code, start, call) if stop == last else None)
    variables = {x.value for x in code[end:call] if x.op in ("LOAD_FAST", "LOAD_DEREF")}
    are_known = all(_if_unchanged(AccessPath("local", x), code, start, call) for x in variables)
    return Reflection(function, arguments, variables if are_known else None)


def _if_unchanged(
    path: AccessPath | None, code: list[Instruction], start: int, end: int
) -> AccessPath | None:
    """`path`, unless the line of `code[start]` may change its value before it reaches `end`."""
    if path is None:
        return None
    earlier = [x for x in code[:end] if x.line == code[start].line]
    if any(x.op.startswith("STORE") and x.value == path.name for x in earlier):
        return None
    callee_can_change_it = path.accesses or path.root in ("cell", "global")
    if callee_can_change_it and any(x.op in CALLS for x in earlier):
        return None
    return path


def static_value(path: AccessPath | None, frame: FrameType) -> Any:
    """The value of `path` in `frame`, or MISSING if finding it would run any of the user's code."""
    if path is None or path.root in ("stack", "common"):
        return MISSING
    scope = frame.f_globals if path.root == "global" else frame.f_locals
    value = path.name if path.root == "constant" else scope.get(path.name, MISSING)
    for access in path.accesses:
        if isinstance(access, tuple):
            value = value.get(access[0], MISSING) if type(value) is dict else MISSING
            continue
        found = inspect.getattr_static(value, access, MISSING)
        if type(found) is MemberDescriptorType:  # a slot
            value = getattr(value, access, MISSING)
        else:
            value = MISSING if hasattr(type(found), "__get__") else found
    return value
