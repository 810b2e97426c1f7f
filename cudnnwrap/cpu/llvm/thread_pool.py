"""Runs a list of compiled routines on all cores, with no Python between them.

A routine is cut into parts. The caller offers each part in a slot, and every thread claims slots,
its own share first. So a thread that is late or asleep holds nobody up, and results depend on the
parts alone. Workers spin for a moment after a run, and then sleep.
"""

import ctypes
import functools
import struct
import threading
from array import array
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.forking import in_forked_child
from cudnnwrap.base.sizes import Size, computed, example_of
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm.arithmetic import convert
from cudnnwrap.cpu.llvm.builder import FunctionBuilder, IRValue, LocalVariable, Pointer
from cudnnwrap.cpu.llvm.machine import Compiled, machine
from cudnnwrap.cpu.steps import Joinable
from cudnnwrap.cpu.threads import Job

_MAX_PARTS = 256
_MAX_PARTS_PER_THREAD = 16

# The pool's shared state is an array of 64-bit words, at these places. Words that change at
# different times are on different cache lines.
#   _ACTIVE      1 while a caller owns the pool
#   _GENERATION  counts the routines offered, so that a worker sees a new one
#   _PARTS       the current routine's number of parts
#   _REMAINING   how many of those have not finished
#   _GAVE_UP     1 if one of them gave up
#   _SLOTS       for each part, the address of the call until a thread claims it, and then 0
_ACTIVE, _GENERATION, _PARTS, _REMAINING, _GAVE_UP, _SLOTS = 0, 8, 9, 16, 17, 24

_FUNCTION, _ARGUMENTS, _COUNT, _WORDS_PER_CALL = range(4)
"""A job is a table of calls, each a function's address, that of its arguments, and its parts."""
_SPINS_BEFORE_SLEEP, _SPINS_PER_YIELD = 1 << 14, 1 << 8


class Routine(FunctionBuilder):
    """Builds a function that the pool calls once for each of its `parts`, on any thread.

    The function takes the operands' addresses, the part's number and the thread's. It may return
    1 to give up, if its call has a fallback.

    A `Size` may stand for any number that the code computes with, and for `parts`. It is passed
    at run time, so the source does not depend on its value. Counts of lanes and of locals, and
    the numbers of a `vector`, must be plain ints.
    """

    def __init__(self, parts: int) -> None:
        super().__init__("part", "ptr", "i64", "i64")
        self.parts = parts
        _, self.part, self.thread = self.parameters
        self._words: list[int] = []
        """What is passed before the addresses, from the nearest on."""
        self._sizes: dict[str, IRValue] = {}
        """The loaded value of each Size, by its text."""

    def constant(self, number: Any, element_type: str, lanes: int = 0) -> IRValue:
        if type(number) is not Size:
            return super().constant(number, element_type, lanes)
        if number.text not in self._sizes:
            self._sizes[number.text] = self.runtime_constant(number)
        with self._at_entry():
            return convert(self._sizes[number.text], element_type).splat(lanes)

    def runtime_constant(self, number: Any) -> IRValue:
        """A double or an i64 that is passed at run time, so that the source does not hold it."""
        is_float = isinstance(example_of(number), float)
        self._words.append(computed(_bits, number) if is_float else number)
        words = Pointer(self.parameters[0], "double" if is_float else "i64")
        with self._at_entry():
            return (words + -len(self._words)).load()

    def operand(self, number: int, element_type: str) -> Pointer:
        return Pointer((Pointer(self.parameters[0], "ptr") + number).load(), element_type)

    def item_range(self, items: int) -> tuple[IRValue, IRValue]:
        """This part's start and stop, when `items` are divided evenly among the parts."""
        return self.part * items // self.parts, (self.part + 1) * items // self.parts

    def finish(self, result: IRValue | int = 0) -> "CompiledRoutine":
        """Compiles it, unless the same source has been compiled before."""
        code = machine().compile(self.source(result), "part")
        return CompiledRoutine(code, self.parts, tuple(reversed(self._words)))


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


@dataclass
class CompiledRoutine:
    """A routine's machine code and numbers. Call it with the operands' addresses to get the job.

    If it was built from Sizes, return it in the second part of a `Template`, which fills them in.
    """

    code: Compiled
    parts: int
    words: tuple[int, ...]

    def __call__(self, *addresses: int, fallback: Job | None = None) -> "NativeJob":
        arguments = array("q", self.words + addresses)
        first_address = arguments.buffer_info()[0] + arguments.itemsize * len(self.words)
        call = [self.code.address, first_address, self.parts]
        return NativeJob(call, [fallback], (self.code, arguments))


def count_parts(items: int, work: int, min_work_per_part: int) -> int:
    """How many parts to make: several per thread, so that others can take over from a slow one.

    Of Sizes it gives a Size, and notes no condition.
    """
    parts: int = computed(_count_parts, items, work, min_work_per_part)
    return parts


def _count_parts(items: int, work: int, min_work_per_part: int) -> int:
    count, parts = threads.count(), min(items, work // min_work_per_part)
    if count == 1:
        return 1
    if parts < count:
        return max(parts, 1)
    return min(parts // count * count, _MAX_PARTS_PER_THREAD * count, _MAX_PARTS)


class NativeJob(Joinable):
    """A job of compiled routines. Once joined, any number of them cost one call from Python."""

    def __init__(self, words: list[int], fallbacks: list[Job | None], owner: object) -> None:
        self._words, self._fallbacks, self._owner = words, fallbacks, owner
        self._table: array[int] | None = None
        """The words as memory. Most jobs are joined to others, and never need it."""
        self._is_parallel = False

    @classmethod
    def joined(cls, jobs: Sequence["NativeJob"]) -> "NativeJob":
        if len(jobs) == 1:
            return jobs[0]
        words: list[int] = []
        fallbacks: list[Job | None] = []
        for job in jobs:
            words += job._words
            fallbacks += job._fallbacks
        return cls(words, fallbacks, [job._owner for job in jobs])

    def __call__(self) -> None:
        if self._table is None:
            self._is_parallel = max(self._words[_COUNT::_WORDS_PER_CALL]) > 1
            self._table = array("q", self._words)
        pool, count = _pool(threads.count() if self._is_parallel else 1), len(self._fallbacks)
        pool.wake()
        table = self._table.buffer_info()[0]
        done = pool.run(pool.words, table, 0, count, pool.size)
        while done < count:
            fallback = self._fallbacks[done]
            assert fallback
            fallback()
            done = pool.run(pool.words, table, done + 1, count, pool.size)


class ThreadPool:
    """Worker threads that stay in machine code while there is work."""

    def __init__(self, size: int) -> None:
        self.size = size
        """The number of threads, including the caller's."""
        self.words = (c_int64 * (_SLOTS + _MAX_PARTS))()
        self._code = (
            machine().compile(_run_source(), "run"),
            machine().compile(_serve_source(), "serve"),
        )
        self.run = ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p, *[c_int64] * 3)(
            self._code[0].address
        )
        self._serve = ctypes.CFUNCTYPE(c_int64, c_void_p, c_int64, c_int64)(self._code[1].address)
        self._asleep: list[threading.Lock] = []
        with suppress(RuntimeError):  # an exiting Python starts no threads; the caller does all
            for number in range(1, size):
                threading.Thread(None, self._work, "cudnnwrap", (number,), daemon=True).start()

    def wake(self) -> None:
        try:
            while self._asleep:
                self._asleep.pop().release()
        except IndexError:  # another caller was quicker
            pass

    def _work(self, number: int) -> None:
        wakeup = threading.Lock()
        wakeup.acquire()
        while True:
            self._serve(self.words, number, self.size)
            if not self.words[_ACTIVE]:
                self._asleep.append(wakeup)
                wakeup.acquire()


_pool = functools.cache(ThreadPool)
in_forked_child(_pool.cache_clear)


def _atomic_load(word: Pointer) -> IRValue:
    return word.address.code.value("i64", 0, f"load atomic i64, {word.address} acquire, align 8")


def _atomic_store(word: Pointer, value: IRValue | int) -> None:
    code = word.address.code
    code.emit(f"store atomic {code.broadcast(value)[0]}, {word.address} release, align 8")


def _atomic_update(word: Pointer, how: str, value: IRValue | int) -> IRValue:
    """Returns what the word held before."""
    code = word.address.code
    return code.value(
        "i64", 0, f"atomicrmw {how} {word.address}, {code.broadcast(value)[0]} acq_rel"
    )


def _call(call: Pointer, part: IRValue, thread: IRValue | int) -> IRValue:
    code = part.code
    function, arguments = ((call + n).load().to("inttoptr", "ptr") for n in (_FUNCTION, _ARGUMENTS))
    return code.value(
        "i64", 0, f"call i64 {function.text}({arguments}, {part}, {code.broadcast(thread)[0]})"
    )


def _claim(pool: Pointer, thread: IRValue | int, size: IRValue) -> None:
    """Emits a pass over all slots, from this thread's own, that runs each part still on offer."""
    code, parts = size.code, _atomic_load(pool + _PARTS)
    first = parts * thread // size
    with code.loop(0, parts) as step:
        part = (first + step < parts).select(first + step, first + step - parts)
        slot = pool + _SLOTS + part
        with code.when(_atomic_load(slot).differs(0)):  # a load is cheaper than a failed exchange
            call = _atomic_update(slot, "xchg", 0)
            with code.when(call.differs(0)):
                gave_up = _call(Pointer(call.to("inttoptr", "ptr"), "i64"), part, thread)
                with code.when(gave_up.differs(0)):
                    _atomic_store(pool + _GAVE_UP, 1)
                _atomic_update(pool + _REMAINING, "sub", 1)


def _spin(spins: LocalVariable) -> None:
    """Emits one step of a busy wait. It yields now and then, in case a thread needs this core."""
    count = spins.get() + 1
    spins.set(count)
    if pause := machine().pause:
        count.code.call(pause, "void", 0)
    with count.code.when((count % _SPINS_PER_YIELD).equals(0)):
        count.code.call("sched_yield", "i32", 0)


def _run_source() -> str:
    """The caller's function, `run(pool, table, start, count, size)`.

    It makes the table's calls from `start` on, and returns the number of the first that gave up,
    or else `count`.
    """
    code = FunctionBuilder("run", "ptr", "ptr", "i64", "i64", "i64")
    pool, table = (Pointer(address, "i64") for address in code.parameters[:2])
    start, count, size = code.parameters[2:]
    owns_pool = LocalVariable(code.constant(0, "i1"))
    number = LocalVariable(start)
    gave_up = LocalVariable(code.constant(0, "i64"))
    with code.when(size > 1):  # if another caller has the pool, this one works alone
        owns_pool.set(_atomic_update(pool + _ACTIVE, "xchg", 1).equals(0))
    with code.repeat(lambda: (number.get() < count) & gave_up.get().equals(0)):
        call = table + number.get() * _WORDS_PER_CALL
        parts = (call + _COUNT).load()
        in_parallel = owns_pool.get() & (parts > 1)
        with code.when(in_parallel ^ 1), code.loop(0, parts) as part:
            gave_up.set(gave_up.get() | _call(call, part, 0))
        with code.when(in_parallel):
            for word, value in ((_GAVE_UP, 0), (_REMAINING, parts), (_PARTS, parts)):
                _atomic_store(pool + word, value)
            with code.loop(0, parts) as part:
                _atomic_store(pool + _SLOTS + part, call.address.to("ptrtoint", "i64"))
            _atomic_store(pool + _GENERATION, _atomic_load(pool + _GENERATION) + 1)
            _claim(pool, 0, size)
            spins = LocalVariable(code.constant(0, "i64"))
            with code.repeat(lambda: _atomic_load(pool + _REMAINING) > 0):
                _spin(spins)
            gave_up.set(_atomic_load(pool + _GAVE_UP))
        number.set(number.get() + 1 - gave_up.get())
    with code.when(owns_pool.get()):
        _atomic_store(pool + _ACTIVE, 0)
    return code.source(number.get())


def _serve_source() -> str:
    """A worker's function, `serve(pool, thread, size)`. It returns once the pool stays idle."""
    code = FunctionBuilder("serve", "ptr", "i64", "i64")
    pool, (thread, size) = Pointer(code.parameters[0], "i64"), code.parameters[1:]
    seen, spins = LocalVariable(code.constant(-1, "i64")), LocalVariable(code.constant(0, "i64"))
    with code.repeat(
        lambda: (spins.get() < _SPINS_BEFORE_SLEEP) | _atomic_load(pool + _ACTIVE).differs(0)
    ):
        _spin(spins)
        now = _atomic_load(pool + _GENERATION)
        with code.when(now.differs(seen.get())):
            seen.set(now)
            _claim(pool, thread, size)
            spins.set(code.constant(0, "i64"))
    return code.source()
