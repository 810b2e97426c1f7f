"""Single PTX instructions, at the edges for which the PTX ISA states a result."""

import math
import operator
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.tools import need_compiler

NAN, INF, TINY = math.nan, math.inf, 2.0**-130  # the last is subnormal in f32
MIN32, MAX32, MIN64, MAX64 = -(2**31), 2**31 - 1, -(2**63), 2**63 - 1

# The instruction, the types of its result and its operands, the operands, and the result.
CASES = [
    ("add.s32", "s32 s32 s32", MAX32, 1, MIN32),
    ("abs.s32", "s32 s32", MIN32, MIN32),
    ("mul.lo.u16", "u16 u16 u16", 0xFFFF, 0xFFFF, 1),
    ("mul.hi.s64", "s64 s64 s64", MIN64, 6, -3),
    ("mul.hi.u32", "u32 u32 u32", 2**32 - 1, 2**32 - 1, 2**32 - 2),
    ("mad.wide.s32", "s64 s32 s32 s64", MIN32, 4, 1, -(2**33) + 1),
    ("div.s32", "s32 s32 s32", -7, 2, -3),
    ("rem.s64", "s64 s64 s64", -7, 2, -1),
    ("min.u32", "u32 u32 u32", 2**31, 1, 1),
    ("shl.b32", "u32 u32 u32", 1, 32, 0),
    ("shr.u64", "u64 u64 u32", 2**63, 64, 0),
    ("shr.s16", "s16 s16 u32", -2, 99, -1),
    ("shf.l.wrap.b32", "u32 u32 u32 u32", 0xA0000000, 1, 36, 0x1A),
    ("shf.r.clamp.b32", "u32 u32 u32 u32", 1, 2, 36, 2),
    ("bfe.s32", "s32 s32 u32 u32", 0xA0, 4, 4, -6),
    ("bfe.s32", "s32 s32 u32 u32", MIN32, 30, 8, -2),
    ("bfe.u32", "u32 u32 u32 u32", 2**31, 30, 8, 2),
    ("bfi.b32", "u32 u32 u32 u32 u32", 0x1F5, 0xF00F, 4, 8, 0xFF5F),
    ("prmt.b32", "u32 u32 u32 u32", 0x33228011, 0x77665544, 0x9170, 0xFF807711),
    ("clz.b32", "u32 u32", 0, 32),
    ("clz.b64", "u32 u64", 5, 61),
    ("popc.b64", "u32 u64", 2**63 + 3, 3),
    ("brev.b32", "u32 u32", 6, 0x60000000),
    ("bfind.shiftamt.u32", "u32 u32", 5, 29),
    ("lop3.b32 %0, %1, %2, %3, 0xE4", "u32 u32 u32 u32", 0xAA, 0x55, 0x0F, 0x5A),
    ("dp4a.s32.u32", "s32 u32 u32 s32", 0x02FF, 0x03FF, 1, -248),
    ("dp2a.hi.u32.u32", "u32 u32 u32 u32", 0x20100, 0x05030707, 1, 779),
    ("add.cc.u32 %0, %1, %1; addc.u32 %0, %0, 4", "u32 u32", 2**31 + 1, 7),
    ("sub.cc.u64 %0, 0, %1; subc.u64 %0, 9, 4", "u64 u64", 1, 4),
    ("cvt.rzi.s32.f32", "s32 f32", NAN, 0),
    ("cvt.rzi.s32.f64", "s32 f64", NAN, MIN32),
    ("cvt.rzi.s64.f32", "s64 f32", NAN, MIN64),
    ("cvt.rzi.u64.f64", "u64 f64", NAN, 2**63),
    ("cvt.rzi.s32.f32", "s32 f32", 2.0**31, MAX32),
    ("cvt.rzi.s64.f64", "s64 f64", 2.0**63, MAX64),
    ("cvt.rzi.s64.f32", "s64 f32", -INF, MIN64),
    ("cvt.rzi.u32.f32", "u32 f32", -5, 0),
    ("cvt.rzi.u64.f64", "u64 f64", 1.5 * 2**63, 3 * 2**62),
    ("cvt.rzi.s8.f32", "s32 f32", -300, -128),
    ("cvt.rni.s32.f32", "s32 f32", 2.5, 2),
    ("cvt.rmi.s32.f32", "s32 f32", -TINY, -1),
    ("cvt.rmi.ftz.s32.f32", "s32 f32", -TINY, 0),
    ("cvt.rpi.f64.f64", "f64 f64", -0.5, -0.0),
    ("cvt.s32.s8", "s32 u32", 0x180, -128),
    ("cvt.sat.u8.s32", "u32 s32", 300, 255),
    ("cvt.sat.f32.f32", "f32 f32", NAN, 0.0),
    ("cvt.rn.f32.u64", "f32 u64", 2**63 + 2**39 + 1, 2.0**63 + 2**40),
    ("cvt.rp.f32.s64", "f32 s64", 2**60 + 1, 2.0**60 + 2**37),
    ("cvt.rz.f64.s64", "f64 s64", -MAX64, -(2.0**63) + 1024),
    ("cvt.rn.bf16.s64", "bf16 s64", 2**60 + 2**52 + 1, 2.0**60 + 2**53),
    ("cvt.rn.f16.f64", "f16 f64", 1 + 2**-11 + 2**-40, 1 + 2**-10),
    ("cvt.rn.f16.f32", "u16 f32", NAN, 0x7FFF),
    ("cvt.rn.relu.f16.f32", "f16 f32", -1, 0.0),
    ("cvt.rn.bf16x2.f32", "u32 f32 f32", 1, -2, 0x3F80C000),
    ("add.f32", "f32 f32 f32", TINY, TINY, 2 * TINY),
    ("add.ftz.f32", "f32 f32 f32", TINY, 2.0**-126, 2.0**-126),
    ("mul.ftz.f32", "f32 f32 f32", -(2.0**-126), 0.5, -0.0),
    ("add.rm.f32", "f32 f32 f32", 1, -1, -0.0),
    ("sqrt.rp.f32", "f32 f32", 1 + 2**-23, 1 + 2**-23),
    ("add.sat.f16", "f16 f16 f16", 0.75, 0.5, 1.0),
    ("mul.ftz.f16", "f16 f16 f16", 2.0**-14, 0.5, 0.0),
    ("fma.rn.bf16", "bf16 bf16 bf16 bf16", 1.0625, 1.0625, 2.0**-100, 1.1328125),
    ("add.f16x2", "u32 u32 u32", 0x3C004000, 0x3C00BC00, 0x40003C00),
    ("div.approx.f32", "f32 f32 f32", 2.0**127, 2.0**127, 0.0),
    ("ex2.approx.ftz.f32", "f32 f32", -130, 0.0),
    ("rcp.approx.ftz.f64", "u64 f64", 3, 0x3FD5555500000000),
    ("copysign.f32", "f32 f32 f32", -0.0, 3, -3.0),
    ("min.f32", "f32 f32 f32", 0.0, -0.0, -0.0),
    ("max.f64", "f64 f64 f64", -0.0, 0.0, 0.0),
    ("max.f32", "f32 f32 f32", NAN, -1, -1.0),
    ("min.f32", "f32 f32 f32", 1, NAN, 1.0),
    ("max.NaN.f32", "f32 f32 f32", 1, NAN, NAN),
    ("set.ne.u32.f32", "s32 f32 f32", NAN, 1, 0),
    ("set.equ.u32.f64", "s32 f64 f64", NAN, 1, -1),
    ("set.ltu.f32.f32", "f32 f32 f32", NAN, 1, 1.0),
    ("set.lo.u32.u32", "s32 u32 u32", 1, 2**31, -1),
    ("set.lt.f16x2.f16x2", "u32 u32 u32", 0x3C004000, 0x40003C00, 0x3C000000),
]
# The operation and its type, what is in memory, the operands, and what is there afterwards.
ATOMICS = [
    ("add.u64", 2**32 - 1, 1, 2**32),
    ("add.f32", 2.0**-126, TINY, 2.0**-126),
    ("add.f64", 0.5, 0.25, 0.75),
    ("max.s32", -1, 1, 1),
    ("max.u64", 2**63, 1, 2**63),
    ("min.s64", 1, MIN64, MIN64),
    ("min.u32", 2**31, 1, 1),
    ("cas.b32", 5, 5, 7, 7),
    ("cas.b64", 2**32 + 5, 5, 7, 2**32 + 5),
    ("exch.b64", 1, 2**40, 2**40),
    ("inc.u32", 3, 3, 0),
    ("dec.u32", 0, 3, 3),
    ("xor.b32", 6, 3, 5),
]
ROUNDINGS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


@pytest.fixture(autouse=True)
def compiler():
    need_compiler()


def dtype_of(type):
    if type == "bf16":
        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(f"{type[0].replace('s', 'i').replace('b', 'u')}{int(type[1:]) // 8}")


def statement(text, types, slots, sources=None):
    """Inline PTX whose operands, the result first, are in 8-byte slots of the array `x`."""
    registers = {2: ("h", "short"), 4: ("r", "int"), 8: ("l", "long long")}
    operands = [
        '"{}"(*({}*)(x + {}))'.format(*registers[dtype_of(type).itemsize], slot)
        for type, slot in zip(types, slots)
    ]
    if " " not in text:
        text += " " + ", ".join(f"%{index}" for index in range(len(types)))
    inputs = ", ".join([*operands[1:], *(sources or [])])
    return f'asm volatile("{text};" : "={operands[0][1:]} : {inputs} : "memory");\n'


class Program:
    """Many instructions in one kernel, since each kernel takes a while to compile."""

    def __init__(self):
        self.slots, self.body = [], ""

    def store(self, type, value):
        self.slots.append(np.array(value, dtype_of(type)).tobytes().ljust(8, b"\0"))
        return len(self.slots) - 1

    def add(self, text, types, operands, sources=None):
        slots = [self.store(type, value) for type, value in zip(types, [0, *operands])]
        self.body += statement(text, types, slots, sources)
        return slots[0]

    def run(self, raw):
        source = f'extern "C" __global__ void k(long long* x) {{\n{self.body}}}'
        x = raw.upload(np.frombuffer(b"".join(self.slots), np.int64))
        raw.launch(raw.load(source)[1], [1], [1], x)
        result = raw.download(x, (len(self.slots), 8), np.uint8)
        return lambda slot, type: result[slot].view(dtype_of(type))[0].item()


def test_edges(raw):
    program = Program()
    slots = [program.add(text, types.split(), operands) for text, types, *operands, _ in CASES]
    read = program.run(raw)
    results = [(*case[:-1], read(slot, case[1].split()[0])) for case, slot in zip(CASES, slots)]
    assert list(map(repr, results)) == list(map(repr, CASES))  # so that -0.0 and NaN count


def test_atomics(raw):
    program, slots = Program(), []
    for name, old, *operands, _ in ATOMICS:
        type, count = name[-3:], len(operands)
        cell = program.store(type, old)
        text = f"atom.global.{name} %0, [%{count + 1}], " + ", ".join(["%1", "%2"][:count])
        slots.append(
            (program.add(text, [type] * (count + 1), operands, [f'"l"(x + {cell})']), cell)
        )
    read = program.run(raw)
    for (name, old, *_, new), (returned, cell) in zip(ATOMICS, slots):
        assert (read(returned, name[-3:]), read(cell, name[-3:])) == (old, new), name


def rounded(exact, type, rounding):
    """A fraction as IEEE 754 rounds it."""
    limits = ml_dtypes.finfo(dtype_of(type))
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    result, largest = ROUNDINGS[rounding](exact / step) * step, float(limits.max)
    if abs(result) <= largest:
        return float(result)
    overflows = rounding in ("rn", "rp" if exact > 0 else "rm")
    return math.copysign(INF if overflows else largest, exact)


def test_rounding_modes_against_exact_arithmetic(raw):
    operations = {
        "add.{}.f32": operator.add,
        "sub.{}.f64": operator.sub,
        "mul.{}.f32": operator.mul,
        "div.{}.f64": operator.truediv,
        "fma.{}.f32": lambda a, b, c: a * b + c,
        "cvt.{}.f32.f64": lambda a: a,
        "cvt.{}.f16.f32": lambda a: a,
        "cvt.{}.bf16.f64": lambda a: a,
    }
    rows, lines, count = [], "", 64
    for name, function in operations.items():
        types = re.findall(r"b?f\d+", name)
        types = [types[0]] + [types[-1]] * {"cvt": 1, "fma": 3}.get(name[:3], 2)
        for rounding in ROUNDINGS:
            slots = [f"{4 * count * len(rows) + index} + 4 * threadIdx.x" for index in range(4)]
            lines += statement(name.format(rounding), types, slots)
            rows.append((name, function, types, rounding))

    random, shape = np.random.default_rng(0), (len(rows), count, 4)
    numbers = random.normal(size=shape) * 2.0 ** random.integers(-26, 19, shape)
    x = np.zeros((*shape, 8), np.uint8)
    for cells, row, (_, _, types, _) in zip(x, numbers, rows):
        cells.view(dtype_of(types[-1]))[..., 0] = row
    address = raw.upload(x)
    source = f'extern "C" __global__ void k(long long* x) {{\n{lines}}}'
    raw.launch(raw.load(source)[1], [1], [count], address)

    for cells, (name, function, types, rounding) in zip(raw.download(address, x.shape, "u1"), rows):
        operands = cells.view(dtype_of(types[-1]))[:, 1 : len(types), 0].tolist()
        expected = [rounded(function(*map(Fraction, row)), types[0], rounding) for row in operands]
        assert cells.view(dtype_of(types[0]))[:, 0, 0].tolist() == expected, name.format(rounding)
