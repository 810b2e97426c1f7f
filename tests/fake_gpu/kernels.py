"""Modules and launches: the PTX that NVRTC made of a kernel, run on the host."""

import ctypes
import json
import math
from ctypes import Structure, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p

import numpy as np

from tests.fake_gpu import compiler
from tests.fake_gpu.capture import Work
from tests.fake_gpu.ledger import Ledger, Refused, Result, require
from tests.fake_gpu.memory import Memory

_FAULTS = {  # by cw_fault
    1: (Result.ILLEGAL_ADDRESS, "reads out of bounds: {place}"),
    2: (Result.ILLEGAL_ADDRESS, "writes out of bounds: {place}"),
    3: (Result.MISALIGNED_ADDRESS, "makes a misaligned access: {place}"),
    4: (Result.LAUNCH_FAILED, "waits in a shuffle for a lane that never comes"),
    5: (Result.LAUNCH_FAILED, "divides an integer by zero, or overflows in dividing"),
    6: (Result.LAUNCH_FAILED, "traps, or fails an assertion"),
}
_PAGE = 1024  # more than any variable asks to be aligned to


class _Ranges(Structure):
    """cw_ranges."""

    _fields_ = (("first", c_void_p), ("count", c_uint64))

    @classmethod
    def of(cls, ranges: np.ndarray) -> "_Ranges":
        return cls(ranges.ctypes.data, len(ranges))


class _Launch(Structure):
    """cw_launch."""

    _fields_ = (
        ("entry", c_void_p),
        ("parameters", c_void_p),
        ("dimensions", c_uint * 6),
        ("allocations", _Ranges),
        ("variables", _Ranges),
        ("shared", _Ranges),
        ("globals", c_uint64),
        ("waits", c_int),
    )


class _Report(Structure):
    """cw_report."""

    _fields_ = (
        ("address", c_uint64),
        ("size", c_uint64),
        ("fault", c_int),
        ("block", c_uint),
        ("thread", c_uint),
        ("in_shared", c_int),
        ("raced", c_int),
    )


class Module:
    def __init__(self, ptx: str, ledger: Ledger, memory: Memory) -> None:
        self.ledger, self.memory, self.loaded = ledger, memory, True
        library = compiler.build_kernels(ptx)
        description = json.loads(c_char_p.in_dll(library, "cw_description").value)
        self._shared = description["shared"]
        self._load_variables({start: bytes.fromhex(text) for start, text in description["globals"]})
        self._functions = {
            name: Function(self, name, ctypes.cast(library[f"cw_kernel_{name}"], c_void_p), **facts)
            for name, facts in description["kernels"].items()
        }

    def _load_variables(self, contents: dict[int, bytes]) -> None:
        """Each load of a module has global variables of its own."""
        ranges = [(start, start + len(content)) for start, content in contents.items()]
        self._storage = ctypes.create_string_buffer(_next_page(ranges) + _PAGE)
        self.globals = -(-ctypes.addressof(self._storage) // _PAGE) * _PAGE
        self.variables = np.array(ranges, np.uint64) + np.uint64(self.globals)
        for start, content in contents.items():
            ctypes.memmove(self.globals + start, content, len(content))

    def shared_ranges(self, dynamic_size: int) -> np.ndarray:
        """The start and end of each shared variable, and then of the dynamic shared memory."""
        start = _next_page(self._shared)
        return np.array([*self._shared, (start, start + dynamic_size)], np.uint64)

    def function(self, name: str) -> "Function":
        if name not in self._functions:  # no violation: callers probe for a function this way
            raise Refused(Result.NOT_FOUND)
        return self._functions[name]


def _next_page(ranges: list) -> int:
    """An offset that leaves a gap after the last range."""
    end = ranges[-1][1] if ranges else 0
    return (-(-end // _PAGE) + 1) * _PAGE


class Function:
    def __init__(
        self,
        module: Module,
        name: str,
        entry: c_void_p,
        sizes: list[int],
        max_threads: int | None,
        waits: bool,
    ) -> None:
        self._module, self._name, self._entry = module, name, entry
        self._sizes, self._max_threads, self._waits = sizes, max_threads or math.inf, waits

    def prepare(self, grid: tuple, block: tuple, shared: int, parameters: int) -> Work:
        """Check a launch, and copy the values of its parameters."""
        limits = self._module.ledger.card.properties
        for what, sizes, most in (
            ("grid", grid, limits["maxGridSize"]),
            ("block", block, limits["maxBlockSize"]),
            ("block's thread count", [math.prod(block)], [limits["maxThreadsPerBlock"]]),
            ("block's thread count", [math.prod(block)], [self._max_threads]),
        ):
            if not all(1 <= size <= limit for size, limit in zip(sizes, most)):
                raise Refused(Result.INVALID_VALUE, f"the {what} is {sizes}; the limit is {most}")
        fits = shared <= limits["maxSharedMemoryPerBlock"]
        require(fits, Result.INVALID_VALUE, f"{shared} bytes of shared memory are too many")

        require(parameters or not self._sizes, Result.INVALID_VALUE, "there are no parameters")
        pointers = (c_void_p * len(self._sizes)).from_address(parameters)
        require(all(pointers), Result.INVALID_VALUE, "the address of a parameter is null")
        values = [ctypes.string_at(at, size) for at, size in zip(pointers, self._sizes)]
        frozen = (ctypes.c_char_p * len(values))(*values)
        dimensions, shared_ranges = (*grid, *block), self._module.shared_ranges(shared)
        return lambda: self._run(dimensions, shared_ranges, frozen)

    def _run(self, dimensions: tuple, shared: np.ndarray, parameters: ctypes.Array) -> None:
        module, report = self._module, _Report()
        violations, allocations = module.ledger.violations, module.memory.ranges()
        if not module.loaded:
            violations.append(f"kernel: {self._name} was pending when its module was unloaded")
        launch = _Launch(
            self._entry,
            ctypes.addressof(parameters),
            dimensions,
            *map(_Ranges.of, (allocations, module.variables, shared)),
            module.globals,
            self._waits,
        )
        compiler.runtime().cw_run(byref(launch), byref(report))
        if report.raced:
            violations.append(f"kernel: {self._name} races on shared memory; a barrier is missing")
        if report.fault:
            status, text = _FAULTS[report.fault]
            if report.in_shared:
                place = f"{report.size} bytes of shared memory"
            else:
                place = module.memory.describe(report.address, report.size)
            who = f"thread {report.thread} of block {report.block} of {self._name}"
            raise Refused(status, f"{who} {text.format(place=place)}")
