"""Moves, loads, stores and atomics. The runtime checks each access, and says where its bytes are.

A shared address is an offset, as on a GPU. Every other address is the host's own.
"""

from tests.fake_gpu.ptx.operands import (
    BITS,
    FLOATS,
    INTEGERS,
    assign,
    c_type,
    elements,
    identifier,
    integer,
    pack,
)
from tests.fake_gpu.ptx.parser import Instruction, width
from tests.fake_gpu.ptx.table import to_c, translates

_TYPES = (*INTEGERS, *BITS, *FLOATS)
_SPACES = {  # and the function that checks an access to each
    "global": "cw_global",
    "const": "cw_global",
    "shared": "cw_shared",
    "shared::cta": "cw_shared",
    "local": "cw_local",
    "param": None,
    "param::entry": None,
    "param::func": None,
}
# Threads run one at a time and see one memory, so ordering and caching change nothing.
_ORDERING = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc")
_SCOPES = ("cta", "gpu", "gl", "sys")
_CACHING = ("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt")
_ACCESS = (*_SPACES, *_ORDERING, *_SCOPES, *_CACHING, "v2", "v4", "v8")

_EXCHANGES = {
    "exch": "{0}",
    "cas": "{old} == {0} ? {1} : {old}",
    "inc": "{old} >= {0} ? 0 : {old} + 1",
    "dec": "{old} == 0 || {old} > {0} ? {0} : {old} - 1",
}
_UPDATES = ("add", "min", "max", "and", "or", "xor")


def _pointer(instruction: Instruction, operand: str, count: int, access: str) -> str:
    """Declares `at`, for `count` elements at an `[address+offset]`."""
    address = " + ".join(integer(term, "u64") for term in operand.strip("[]").split("+"))
    if check := _SPACES.get(instruction.which(_SPACES), "cw_generic"):
        address = f"{check}({address}, {count * width(instruction.type) // 8}, {access})"
    type = c_type(instruction.type)
    return f"{type}* at = ({type}*)({address});"


@translates(["ld", "ldu"], _TYPES, _ACCESS)
def _load(instruction: Instruction) -> str:
    destinations, type = elements(instruction.operands[0]), instruction.type
    pointer = _pointer(instruction, instruction.operands[1], len(destinations), "CW_READ")
    loads = (assign(name, type, f"at[{index}]") for index, name in enumerate(destinations))
    return f"{{ {pointer} {' '.join(loads)} }}"


@translates(["st"], _TYPES, _ACCESS)
def _store(instruction: Instruction) -> str:
    sources, type = elements(instruction.operands[1]), instruction.type
    pointer = _pointer(instruction, instruction.operands[0], len(sources), "CW_WRITE")
    stores = (f"at[{index}] = {integer(name, type)};" for index, name in enumerate(sources))
    return f"{{ {pointer} {' '.join(stores)} }}"


@translates(
    ["atom", "red"], _TYPES, [*_SPACES, *_ORDERING, *_SCOPES, *_EXCHANGES, *_UPDATES, "noftz"]
)
def _atomic(instruction: Instruction) -> str:
    """A thread yields only where it waits, so a plain update is atomic."""
    type, operands = instruction.type, instruction.operands
    destination, address, *sources = operands if instruction.opcode == "atom" else ("_", *operands)
    old, new = identifier("%cw_old"), identifier("%cw_new")
    if name := instruction.which(_EXCHANGES):
        values = (integer(source, type) for source in sources)
        update = f"{new} = {_EXCHANGES[name].format(*values, old=old)};"
    else:
        # In global memory, the sum of floats flushes subnormal numbers.
        in_shared = _SPACES.get(instruction.which(_SPACES)) == "cw_shared"
        modifiers = ("ftz",) if type == "f32" and not in_shared else ()
        opcode = instruction.which(_UPDATES)
        update = to_c(Instruction(opcode, modifiers, (type,), ("%cw_new", "%cw_old", *sources)))
    return (
        f"{{ {_pointer(instruction, address, 1, 'CW_ATOMIC')} {c_type(type)} {old} = *at, {new}; "
        f"{update} *at = {new}; {assign(destination, type, old)} }}"
    )


@translates(["membar", "fence"], [], [*_ORDERING, *_SCOPES])
def _fence(instruction: Instruction) -> str:
    return ""


@translates(["cvta"], ["u64"], [*_SPACES, "to"])
def _convert_address(instruction: Instruction) -> str:
    destination, source = instruction.operands
    address = integer(source, "u64")
    if _SPACES[instruction.which(_SPACES)] == "cw_shared":
        address += " - CW_SHARED_WINDOW" if "to" in instruction else " + CW_SHARED_WINDOW"
    return assign(destination, "u64", address)


@translates(["mov"], [*_TYPES, "pred"])
def _move(instruction: Instruction) -> str:
    """A vector on one side is packed, or unpacked, with its first element lowest."""
    destinations, sources = map(elements, instruction.operands)
    type = instruction.type
    if len(sources) > 1:
        bits = width(type) // len(sources)
        value = pack([integer(source, f"b{bits}") for source in sources], bits)
    else:
        value = integer(sources[0], type)
    if len(destinations) == 1:
        return assign(destinations[0], type, value)
    bits = width(type) // len(destinations)
    return " ".join(
        assign(name, f"b{bits}", f"{value} >> {index * bits}")
        for index, name in enumerate(destinations)
    )
