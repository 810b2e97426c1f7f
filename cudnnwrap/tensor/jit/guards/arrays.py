"""Finds the NumPy arrays whose elements went nowhere but into tensors.

In `x * array`, the array can be an input of the plan, which each replay reads again. In
`x * max(array)`, Python has computed with the elements, so they need a guard. The two look alike in
bytecode. So every operand of a line counts as read by Python, unless our own code converts it to a
tensor while the instruction that consumes it is running.
"""

import sys
from collections import defaultdict
from types import FrameType

from cudnnwrap.base.descriptors import Array
from cudnnwrap.tensor.jit.guards.instructions import OperandSite

_INSTRUCTION_BYTES = 2


class ArrayOperands:
    def __init__(self) -> None:
        self._sites = defaultdict[int, set[OperandSite]](set)
        """By an array's id, the sites at which it may be an operand."""
        self._unconverted: dict[FrameType, set[OperandSite]] = {}
        """By frame, the operands of its running line that have not become tensors so far."""
        self._read_by_python: set[OperandSite] = set()

    def add(self, array: Array, site: OperandSite) -> None:
        self._sites[id(array)].add(site)

    def start_line(self, frame: FrameType, sites: set[OperandSite]) -> None:
        """Note that `frame` has ended a line, and starts one with these operands."""
        self._read_by_python.update(self._unconverted.get(frame, ()))
        self._unconverted[frame] = sites.copy()

    def are_read_by_python(self, sites: set[OperandSite]) -> bool:
        return sites <= self._read_by_python

    def note_conversion(self, array: Array) -> None:
        """Note that `array` has become a tensor, on behalf of the innermost observed frame."""
        frame: FrameType | None = sys._getframe()
        while frame and frame not in self._unconverted:
            frame = frame.f_back
        if frame is None:
            return
        offset = frame.f_lasti
        while not frame.f_code.co_code[offset]:  # step back over the instruction's inline cache
            offset -= _INSTRUCTION_BYTES
        for site in self._unconverted[frame] & self._sites.get(id(array), set()):
            if site.consumer == offset:
                self._unconverted[frame].remove(site)
                return  # in `f(a, a)`, one conversion accounts for only one of the operands

    def end_lines(self) -> None:
        """End every frame's last line, and drop the frames, which would make reference cycles."""
        self._read_by_python.update(*self._unconverted.values())
        self._unconverted.clear()

    def only_converted(self) -> set[int]:
        """The ids of the arrays that became a tensor at each site where they were an operand."""
        return {key for key, sites in self._sites.items() if sites.isdisjoint(self._read_by_python)}
