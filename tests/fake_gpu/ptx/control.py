"""Branches, calls, and the instructions in which a thread waits for others."""

from tests.fake_gpu.ptx.operands import assign, elements, identifier, integer
from tests.fake_gpu.ptx.parser import Instruction
from tests.fake_gpu.ptx.table import translates, unsupported

WAITING = {"bar", "barrier", "shfl", "vote", "redux"}
"""The opcodes that need each thread to have its own stack."""
ASSERTION = "__assertfail"

_SHUFFLES = ("up", "down", "bfly", "idx")
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
_VOTES = {  # each lane offers the second item, and the first combines them
    "all": ("CW_WARP_AND", "{0}"),
    "any": ("CW_WARP_OR", "{0}"),
    "ballot": ("CW_WARP_OR", "(u32){0} << cw_laneid"),
}
_COUNTS = {"popc": "cw_barrier({0})", "or": "cw_barrier({0}) != 0", "and": "cw_barrier(!{0}) == 0"}


@translates(["bra"], [], ["uni"])
def _branch(instruction: Instruction) -> str:
    return f"goto {identifier(instruction.operands[0])};"


@translates(["ret"], [], ["uni"])
def _return(instruction: Instruction) -> str:
    return "return;"


@translates(["trap"])
def _trap(instruction: Instruction) -> str:
    return "cw_fail(CW_TRAP);"


def callee(instruction: Instruction) -> str:
    return next(operand for operand in instruction.operands if not operand.startswith("("))


@translates(["call"], [], ["uni"])
def _call(instruction: Instruction) -> str:
    """A function takes the addresses of its results and of its arguments."""
    if callee(instruction) == ASSERTION:
        return "cw_fail(CW_TRAP);"
    lists = [elements(operand) for operand in instruction.operands if operand.startswith("(")]
    addresses = ", ".join(identifier(name) for names in lists for name in names)
    return f"{identifier(callee(instruction))}({addresses});"


@translates(["bar", "barrier"], [], ["cta", "sync", "aligned"])
def _block_barrier(instruction: Instruction) -> str:
    if instruction.operands != ("0",):  # a named barrier, or one for a part of the block
        raise unsupported(instruction)
    return "cw_barrier(0);"


@translates(["bar", "barrier"], ["u32", "pred"], ["cta", "red", "aligned", *_COUNTS])
def _counting_barrier(instruction: Instruction) -> str:
    destination, *barrier, predicate = instruction.operands
    if barrier != ["0"]:
        raise unsupported(instruction)
    formula = _COUNTS[instruction.which(_COUNTS)]
    return assign(destination, instruction.type, formula.format(integer(predicate, "pred")))


@translates(["bar"], [], ["warp", "sync"])
def _warp_barrier(instruction: Instruction) -> str:
    return f"cw_warp_call(CW_WARP_SYNC, {integer(instruction.operands[0], 'u32')}, 0, 0);"


@translates(["shfl"], ["b32"], ["sync", *_SHUFFLES])
def _shuffle(instruction: Instruction) -> str:
    """A lane whose source is out of range keeps its own value, and its predicate is false."""
    destination, _, in_range = instruction.operands[0].partition("|")
    value, lane, limits, mask = (integer(operand, "u32") for operand in instruction.operands[1:])
    source = f"cw_source_lane(CW_{instruction.which(_SHUFFLES).upper()}, {lane}, {limits})"
    received = f"cw_warp_call(CW_WARP_SHUFFLE, {mask}, {value}, lane < 0 ? cw_laneid : lane)"
    return (
        f"{{ s32 lane = {source}; {assign(destination, 'u32', received)} "
        f"{assign(in_range or '_', 'pred', 'lane >= 0')} }}"
    )


@translates(["vote"], ["pred", "b32"], ["sync", *_VOTES])
def _vote(instruction: Instruction) -> str:
    destination, predicate, mask = instruction.operands
    call, offer = _VOTES[instruction.which(_VOTES)]
    offer = offer.format(integer(predicate, "pred"))
    result = f"cw_warp_call({call}, {integer(mask, 'u32')}, {offer}, 0)"
    return assign(destination, instruction.type, result)


@translates(["redux"], ["u32", "s32", "b32"], ["sync", *_REDUCTIONS])
def _reduce(instruction: Instruction) -> str:
    destination, value, mask = instruction.operands
    call, type = f"CW_WARP_{instruction.which(_REDUCTIONS).upper()}", instruction.type
    result = f"cw_warp_call({call}, {integer(mask, 'u32')}, {integer(value, type)}, 0)"
    return assign(destination, type, result)
