"""Modules and launches: a kernel's own source, run on the host."""

import ctypes
import math
import re
from ctypes import POINTER, Structure, byref, c_int, c_size_t, c_uint, c_void_p

from tests.standin import compiler
from tests.standin.capture import Work
from tests.standin.ledger import Ledger, Refused, Result, require
from tests.standin.memory import Memory

_KERNEL = re.compile(
    r"""extern \s* "C" \s+ __global__ \s+ (?:void \s+)?
    (?:__launch_bounds__ \s* \( (?P<bound>[^,)]+) [^)]* \) \s*)?
    (?:void \s+)? (?P<name>\w+) \s* \(""",
    re.VERBOSE,
)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FAULTS = {  # by cw_fault
    1: (Result.ILLEGAL_ADDRESS, "reads out of bounds: {place}"),
    2: (Result.ILLEGAL_ADDRESS, "writes out of bounds: {place}"),
    3: (Result.MISALIGNED_ADDRESS, "makes a misaligned access: {place}"),
    4: (Result.LAUNCH_FAILED, "waits in a shuffle for a lane that never comes"),
    5: (Result.LAUNCH_FAILED, "divides an integer by zero, or overflows in dividing"),
}


class _Kernel(Structure):
    """cw_kernel."""

    _fields_ = (
        ("entry", c_void_p),
        ("sizes", POINTER(c_size_t)),
        ("count", c_size_t),
        ("bound", c_size_t),
        ("layout", c_void_p * 3),
    )


class _Report(Structure):
    """cw_report."""

    _fields_ = (
        ("address", c_size_t),
        ("size", c_size_t),
        ("fault", c_int),
        ("block", c_uint),
        ("thread", c_uint),
        ("raced", c_int),
    )


class Module:
    def __init__(self, source: str, ledger: Ledger, memory: Memory) -> None:
        self.ledger, self.memory, self.loaded = ledger, memory, True
        self.cooperative = bool(re.search(r"__syncthreads|__syncwarp|__shfl", source))
        kernels = _KERNEL.finditer(_COMMENT.sub(" ", source))
        bounds = {found["name"]: found["bound"] or "1024" for found in kernels}
        exports = "".join(f"\nCW_EXPORT({name}, {bound})" for name, bound in bounds.items())
        library = compiler.build_kernels(source + exports)
        self._functions = {
            name: Function(self, name, _Kernel.in_dll(library, f"cw_kernel_{name}"))
            for name in bounds
        }

    def function(self, name: str) -> "Function":
        if name not in self._functions:  # a fair way to ask whether there is one
            raise Refused(Result.NOT_FOUND)
        return self._functions[name]


class Function:
    def __init__(self, module: Module, name: str, kernel: _Kernel) -> None:
        self._module, self._name, self._kernel = module, name, kernel
        self._sizes = kernel.sizes[: kernel.count]

    def prepare(self, grid: tuple, block: tuple, shared: int, parameters: int) -> Work:
        """Check a launch, and freeze the values of its parameters."""
        limits = self._module.ledger.card.properties
        for what, sizes, most in (
            ("grid", grid, limits["maxGridSize"]),
            ("block", block, limits["maxBlockSize"]),
            ("block's thread count", [math.prod(block)], [limits["maxThreadsPerBlock"]]),
            ("block's thread count", [math.prod(block)], [self._kernel.bound]),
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
        dimensions = (c_uint * 6)(*grid, *block)
        return lambda: self._run(dimensions, shared, frozen)

    def _run(self, dimensions: ctypes.Array, shared: int, parameters: ctypes.Array) -> None:
        module, report = self._module, _Report()
        violations, ranges = module.ledger.violations, module.memory.ranges()
        if not module.loaded:
            violations.append(f"kernel: {self._name} was pending when its module was unloaded")
        compiler.runtime().cw_launch(
            byref(self._kernel),
            dimensions,
            c_size_t(shared),
            parameters,
            module.cooperative,
            c_void_p(ranges.ctypes.data),
            c_size_t(len(ranges)),
            byref(report),
        )
        if report.raced:
            violations.append(f"kernel: {self._name} races on shared memory; a barrier is missing")
        if report.fault:
            status, text = _FAULTS[report.fault]
            text = text.format(place=module.memory.describe(report.address, report.size))
            who = f"thread {report.thread} of block {report.block} of {self._name}"
            raise Refused(status, f"{who} {text}")
