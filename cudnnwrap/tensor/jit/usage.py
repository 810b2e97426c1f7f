"""What a function's code names: which globals, attributes and keys it can depend on."""

import dis
import functools
import os
import re
import sys
import sysconfig
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType

import numpy as np

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_LIBRARIES = tuple(os.path.join(path, "") for path in (_PACKAGE, np.__path__[0]))
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")

_GLOBAL_OPS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_ANY_ATTRIBUTE = {
    "getattr",
    "hasattr",
    "setattr",
    "vars",
    "__dict__",
    "asdict",
    "astuple",
    "attrgetter",
}
_ANY_KEY = {"get", "items", "keys", "values", "len", "itemgetter", "dict", "copy"}
_INSPECTING = re.compile(
    r"^\w*(SUBSCR|_ITER|UNPACK|JUMP\w*_(TRUE|FALSE)|CONTAINS|IMPORT|FORMAT)|^BINARY_OP \[]"
    r"|^(CALL_FUNCTION_EX|LIST_EXTEND|SET_UPDATE|UNARY_NOT)|^BINARY_OP \S+=$"  # *a, not a, b += a
)
_ANY_KEY_OPS = {"GET_ITER", "DICT_MERGE", "DICT_UPDATE", "CONTAINS_OP"}


@functools.lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    """Neither this package, nor NumPy, nor the standard library."""
    standard = path.startswith((_STANDARD, "<frozen")) and "-packages" not in path
    return not standard and not path.startswith(_LIBRARIES)


def is_users_frame(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    if path == "<string>":  # as are the methods that dataclasses and named tuples generate
        module = str(frame.f_globals.get("__name__"))
        return not module.startswith("namedtuple_") and is_users_module(module)
    return is_users_file(path)


def is_users_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None)
    return is_users_file(path) if path else name not in sys.builtin_module_names


def is_library(value: object) -> bool:
    """Whether it is of code that is not followed, and that could read an array unseen."""
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return bool(module) and not str(module).startswith("cudnnwrap") and not is_users_module(module)


@dataclass(frozen=True, eq=False)
class Usage:
    globals: tuple[str, ...]
    names: frozenset[str]
    """Attributes, and strings that may serve as such."""
    constants: frozenset[object]
    any_attribute: bool
    any_key: bool
    """Whether it may reach attributes, or items, that it does not name."""
    imports: tuple[str, ...] = ()
    inspects_arrays: bool = False
    """Whether it may use an array's values itself: by an index, a loop, a branch or in place."""
    multiplies_matrices: bool = False


NOTHING_NAMED = Usage((), frozenset(), frozenset(), False, False)


@functools.lru_cache(maxsize=1024)
def usage_of(code: CodeType) -> Usage:
    steps = list(dis.get_instructions(code))
    literal = [step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") for step in steps]
    constants = frozenset(step.argval for step, is_literal in zip(steps, literal) if is_literal)
    computed_key = any(
        ("SUBSCR" in step.opname or step.argrepr == "[]") and not after_literal
        for step, after_literal in zip(steps[1:], literal)
    )
    attributes = {step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))}
    return Usage(
        globals=tuple({step.argval: 0 for step in steps if step.opname in _GLOBAL_OPS}),
        names=frozenset(attributes | {text for text in constants if isinstance(text, str)}),
        constants=constants,
        imports=tuple(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        inspects_arrays=any(_INSPECTING.search(f"{step.opname} {step.argrepr}") for step in steps),
        multiplies_matrices=any(step.argrepr == "@" for step in steps),
        any_attribute=not _ANY_ATTRIBUTE.isdisjoint(code.co_names),
        any_key=computed_key
        or not _ANY_KEY.isdisjoint(code.co_names)
        or any(step.opname in _ANY_KEY_OPS for step in steps),
    )
