"""The addresses and loads of a kernel, at one place in its loops."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.sizes import Size
from cudnnwrap.cpu.llvm import gathers
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES, convert
from cudnnwrap.cpu.llvm.builder import IRValue, Pointer
from cudnnwrap.cpu.llvm.partition import Partition
from cudnnwrap.cpu.llvm.thread_pool import Routine
from cudnnwrap.ir.expr.scalar import Access, Expr, walk
from cudnnwrap.ir.expr.table import TABLE
from cudnnwrap.ir.kernel import Kernel


class Vector(NamedTuple):
    """The elements of one step along the innermost axis."""

    lanes: int = 0
    mask: IRValue | None = None
    """The lanes before the end. The others repeat the first, so they are safe to compute."""
    first_total: int = 0
    """In a reduction along this axis, the lane of the totals to which the first lane is added."""


def _counts_up(index: Expr, axis: int) -> bool:
    """Whether it is the position along an axis, plus or minus what does not depend on that."""
    if index.op != "apply":
        return index.op == "axis" and index.detail == axis
    first, *others = index.args
    if index.detail is TABLE["multiply"]:
        return others[0].op == "constant" and others[0].detail == 1 and _counts_up(first, axis)
    is_sum = index.detail in (TABLE["add"], TABLE["subtract"])
    return is_sum and not others[0].axes >> axis & 1 and _counts_up(first, axis)


def _may_be_close(load: Expr) -> bool:
    """Whether its lanes may be close: its strides are small, and no index comes from data."""
    access = load.detail
    if not access.strides:
        return False
    inner, step = len(access.strides) - 1, access.strides[-1]
    steps = [n for x, n in zip(load.args, access.gathered) if x.axes >> inner]
    if not all(type(n) is int and abs(n) <= gathers.LONGEST_STEP for n in (step, *steps)):
        return False
    is_data = any(x.op == "load" and x.axes >> inner for x in walk(load.args))
    return not is_data and bool(steps or step not in (0, 1))


class Accesses:
    """A routine's operands, and where its loops are. `KernelRenderer` emits those loops."""

    def __init__(self, kernel: Kernel, partition: Partition) -> None:
        self._kernel = kernel
        self._item_index: dict[int, IRValue] = {}
        self._partition, self._inner = partition, partition.inner
        self._values: dict[Expr, IRValue] = {}
        self._positions: dict[int, IRValue] = {}
        self._vector = Vector()
        self._code = code = Routine(partition.parts)
        self._strides: dict[tuple[int, Hashable], IRValue] = {}
        """By axis and value. Operands that advance together then need only one register."""
        self._operands = [
            code.operand(slot, "i8" if d.dtype is DataType.BOOL else LLVM_TYPES.get(d.dtype, "i8"))
            + d.origin
            for slot, d in enumerate(kernel.operands)
        ]

    def _stride(self, axis: int, stride: int) -> IRValue | int:
        if axis == self._inner:
            return stride
        key = axis, stride.text if isinstance(stride, Size) else stride
        if key not in self._strides:
            self._strides[key] = self._code.runtime_constant(stride)
        return self._strides[key]

    def _lane_offsets(self, element_type: str) -> IRValue:
        """Each lane's distance from the first, along the innermost axis."""
        lanes, mask, _ = self._vector
        offsets = self._code.vector(element_type, range(lanes))
        return mask.select(offsets, 0) if mask else offsets

    def _load(self, load: Expr, indices: list[IRValue]) -> IRValue:
        if shuffled := self._shifted_row(load, indices) or self._nearby(load, indices):
            return shuffled
        (pointer, lanes), mask = self._pointer(load.detail, indices), self._vector.mask
        if mask and lanes and not pointer.address.lanes:
            return mask.select(pointer.load(lanes, mask), pointer.load())
        return pointer.load(lanes)

    def _shifted_row(self, load: Expr, indices: list[IRValue]) -> IRValue | None:
        """A load at `where(inside, column - start, 0)`, as for padding, without a slow gather."""
        access, varying = load.detail, [at for at, index in enumerate(indices) if index.lanes]
        if len(varying) != 1 or access.strides[-1] or access.gathered[varying[0]] != 1:
            return None
        (at,), index = varying, load.args[varying[0]]
        if index.op != "apply" or index.detail is not TABLE["where"]:
            return None
        inside, column, otherwise = (self._values[x] for x in index.args)
        if otherwise.lanes or not (column.lanes and _counts_up(index.args[1], self._inner)):
            return None
        first, other = (
            self._pointer(access, [*indices[:at], x, *indices[at + 1 :]])[0]
            for x in (column.lane(0), otherwise)
        )
        inside = inside.splat(column.lanes)
        mask = inside & self._vector.mask if self._vector.mask else inside
        return mask.select(first.load(column.lanes, mask), other.load())

    def _nearby(self, load: Expr, indices: list[IRValue]) -> IRValue | None:
        """A load whose lanes are likely to be close, as with a small stride or in resampling."""
        access, operand = load.detail, self._kernel.operands[load.detail.slot]
        if not (gathers.can_shuffle(LLVM_TYPES[load.dtype]) and _may_be_close(load)):
            return None
        pointer, offsets = self._address(access, indices)
        assert offsets
        memory = self._operands[access.slot] + -operand.origin
        size = self._code.runtime_constant(operand.nbytes // operand.dtype.itemsize)
        return gathers.nearby(memory, size, offsets + pointer.distance_from(memory))

    def _checked(self, index: IRValue, slot: int, limit: int, fault: int) -> IRValue:
        """The index, with 0 in lanes that are out of range. The first of those sets the flag."""
        code, flag = self._code, self._operands[slot]
        bad = (index < 0) | (index >= limit)
        with code.when(bad.any()):
            indices = code.local(index.element_type, index.lanes)
            indices.store(index)
            with code.loop(0, index.lanes or 1) as lane:
                value = (indices + lane).load()
                with code.when(((value < 0) | (value >= limit)) & flag.load().equals(0)):
                    flag.store(code.constant(fault, "i64"))
                    (flag + 1).store(value)
        return bad.select(0, index)

    def _pointer(
        self, access: Access, computed: Sequence[IRValue], reduced: bool = False
    ) -> tuple[Pointer, int]:
        """The address of the first lane, or of each if they are not contiguous, and the lanes."""
        pointer, offsets = self._address(access, computed, reduced)
        if offsets:
            return pointer + offsets, offsets.lanes
        return pointer, self._vector.lanes if self._lane_step(access, reduced) else 0

    def _lane_step(self, access: Access, reduced: bool) -> int:
        """The elements from one lane to the next. A reduction along the lanes has one result."""
        if not access.strides or (reduced and self._inner in self._partition.reduced):
            return 0
        return access.strides[-1]

    def _address(
        self, access: Access, computed: Sequence[IRValue], reduced: bool = False
    ) -> tuple[Pointer, IRValue | None]:
        """An address, and each lane's offset from it unless the lanes are contiguous."""
        pointer, step = self._first_lane(access, reduced), self._lane_step(access, reduced)
        terms = [convert(index, "i64") * n for index, n in zip(computed, access.gathered)]
        if step and (step != 1 or any(index.lanes for index in computed)):
            terms.append(self._lane_offsets("i64") * step)
        for term in (x for x in terms if not x.lanes):
            pointer += term
        vectors = [x for x in terms if x.lanes]
        return pointer, sum(vectors[1:], vectors[0]) if vectors else None

    def _first_lane(self, access: Access, reduced: bool = False) -> Pointer:
        """Its address, without any computed index.

        A `reduced` store has the number of its chunk as its position along the reduced axes.
        """
        at, pointer, partition = self._positions, self._operands[access.slot], self._partition
        if reduced:
            at = at | {axis: self._item_index[axis] for axis in partition.reduced}
        for axis in partition.extents:
            if stride := access.strides[axis]:
                pointer += at[axis] * self._stride(axis, stride)
        return pointer
