"""Runs a list of compiled routines on all cores, with no Python between them.

A routine is cut into parts. The caller offers each part in a slot, and every thread claims slots,
its own share first. So a thread that is late or asleep holds nobody up, and results depend on the
parts alone. Helpers spin for a moment after a run, and then sleep.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_int64, c_void_p

from cudnnwrap.base.forking import in_forked_child
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm.builder import Cell, Code, IRValue, Pointer
from cudnnwrap.cpu.llvm.machine import machine
from cudnnwrap.cpu.steps import Joinable
from cudnnwrap.cpu.threads import Job

MOST_PARTS = 256
_ACTIVE, _ROUND, _PARTS, _LEFT, _GAVE_UP, _SLOTS = 0, 8, 9, 16, 17, 24
"""Places in the team's words. Those that change at different times have cache lines apart."""
_FUNCTION, _ARGUMENTS, _COUNT, _WORDS = range(4)
"""The words of one call."""
_IDLE_SPINS, _SPINS_A_YIELD = 1 << 14, 1 << 8


class Routine(Code):
    """A function of some addresses, the number of a part and that of a thread.

    It may return 1 to give up, if its call has a fallback.
    """

    def __init__(self, parts: int) -> None:
        super().__init__("part", "ptr", "i64", "i64")
        self.parts, (_, self.part, self.thread) = parts, self.parameters
        self._given: list[int] = []

    def given(self, number: float) -> IRValue:
        """A double that is no part of the source. These lie before the addresses."""
        self._given.insert(0, struct.unpack("Q", struct.pack("d", number))[0])
        return (Pointer(self.parameters[0], "double") + -len(self._given)).load()

    def operand(self, number: int, kind: str) -> Pointer:
        return Pointer((Pointer(self.parameters[0], "ptr") + number).load(), kind)

    def share(self, items: int) -> tuple[IRValue, IRValue]:
        """The first item of this part, and that of the next."""
        return self.part * items // self.parts, (self.part + 1) * items // self.parts

    def finish(self, result: IRValue | int = 0) -> Callable[..., "NativeJob"]:
        """A function from addresses to the job."""
        compiled, parts = machine().compile(self.source(result), "part"), self.parts
        function, given = compiled.address, self._given

        def bind(*addresses: int, fallback: Job | None = None) -> NativeJob:
            arguments = (c_void_p * (len(given) + len(addresses)))(*given, *addresses)
            words = [function, ctypes.addressof(arguments) + 8 * len(given), parts]
            return NativeJob(words, [fallback], (compiled, arguments))

        return bind


def count_parts(items: int, work: int, worth_a_part: int) -> int:
    """So that all threads get as many, and a slow one can be helped out."""
    count, parts = threads.count(), min(items, work // worth_a_part)
    if count == 1 or parts < count:
        return 1 if count == 1 else max(parts, 1)
    return min(parts // count * count, 16 * count, MOST_PARTS)


class NativeJob(Joinable):
    """A job of compiled routines. Joined, any number of them cross into machine code once."""

    def __init__(self, words: list[int], fallbacks: list[Job | None], owner: object) -> None:
        self._words, self._fallbacks, self._owner = words, fallbacks, owner
        self._table = (c_int64 * len(words))(*words)
        self._shared = max(words[_COUNT::_WORDS]) > 1

    @classmethod
    def joined(cls, jobs: Sequence["NativeJob"]) -> "NativeJob":
        words = [word for job in jobs for word in job._words]
        return cls(words, [x for job in jobs for x in job._fallbacks], jobs)

    def __call__(self) -> None:
        team, count = _team(threads.count() if self._shared else 1), len(self._fallbacks)
        team.wake()
        done = team.run(team.words, self._table, 0, count, team.size)
        while done < count:
            fallback = self._fallbacks[done]
            assert fallback
            fallback()
            done = team.run(team.words, self._table, done + 1, count, team.size)


class _Team:
    def __init__(self, size: int) -> None:
        self.size = size
        """In threads, with the caller's."""
        self.words = (c_int64 * (_SLOTS + MOST_PARTS))()
        self._code = machine().compile(_run(), "run"), machine().compile(_serve(), "serve")
        self.run = ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p, *[c_int64] * 3)(
            self._code[0].address
        )
        self._serve = ctypes.CFUNCTYPE(c_int64, c_void_p, c_int64, c_int64)(self._code[1].address)
        self._asleep: list[threading.Lock] = []
        with suppress(RuntimeError):  # as Python exits it may refuse; the caller then does all
            for number in range(1, size):
                threading.Thread(None, self._help, "cudnnwrap", (number,), daemon=True).start()

    def wake(self) -> None:
        try:
            while self._asleep:
                self._asleep.pop().release()
        except IndexError:  # another caller was quicker
            pass

    def _help(self, number: int) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            self._serve(self.words, number, self.size)
            if not self.words[_ACTIVE]:
                self._asleep.append(bell)
                bell.acquire()


_team = functools.cache(_Team)
in_forked_child(_team.cache_clear)


def _read(word: Pointer) -> IRValue:
    return word.address.code.value("i64", 0, f"load atomic i64, {word.address} acquire, align 8")


def _write(word: Pointer, value: IRValue | int) -> None:
    code = word.address.code
    code.emit(f"store atomic {code.alike(value)[0]}, {word.address} release, align 8")


def _change(word: Pointer, how: str, value: IRValue | int) -> IRValue:
    """Returns what it held before."""
    code = word.address.code
    return code.value("i64", 0, f"atomicrmw {how} {word.address}, {code.alike(value)[0]} acq_rel")


def _call(call: Pointer, part: IRValue, thread: IRValue | int) -> IRValue:
    code = part.code
    function, arguments = ((call + n).load().to("inttoptr", "ptr") for n in (_FUNCTION, _ARGUMENTS))
    return code.value(
        "i64", 0, f"call i64 {function.text}({arguments}, {part}, {code.alike(thread)[0]})"
    )


def _claim(team: Pointer, thread: IRValue | int, size: IRValue) -> None:
    code, parts = size.code, _read(team + _PARTS)
    first = parts * thread // size
    with code.loop(0, parts) as turn:
        part = (first + turn < parts).select(first + turn, first + turn - parts)
        slot = team + _SLOTS + part
        with (
            code.when(_read(slot).differs(0)),
            code.when((call := _change(slot, "xchg", 0)).differs(0)),
        ):
            with code.when(
                _call(Pointer(call.to("inttoptr", "ptr"), "i64"), part, thread).differs(0)
            ):
                _write(team + _GAVE_UP, 1)
            _change(team + _LEFT, "sub", 1)


def _spin(spins: Cell) -> None:
    """Now and then it gives way, in case the thread that is waited for needs this core."""
    spins.set(count := spins.get() + 1)
    if pause := machine().pause:
        count.code.call(pause, "void", 0)
    with count.code.when((count % _SPINS_A_YIELD).equals(0)):
        count.code.call("sched_yield", "i32", 0)


def _run() -> str:
    """Returns the number of the call that gave up, or else `count`."""
    code = Code("run", "ptr", "ptr", "i64", "i64", "i64")
    team, table = (Pointer(address, "i64") for address in code.parameters[:2])
    start, count, size = code.parameters[2:]
    leads, number, gave_up = (
        Cell(code.constant(0, "i1")),
        Cell(start),
        Cell(code.constant(0, "i64")),
    )
    with code.when(size > 1):  # if another caller has the team, this one works alone
        leads.set(_change(team + _ACTIVE, "xchg", 1).equals(0))
    with code.repeat(lambda: (number.get() < count) & gave_up.get().equals(0)):
        call = table + number.get() * _WORDS
        parts = (call + _COUNT).load()
        together = leads.get() & (parts > 1)
        with code.when(together ^ 1), code.loop(0, parts) as part:
            gave_up.set(gave_up.get() | _call(call, part, 0))
        with code.when(together):
            for word, value in ((_GAVE_UP, 0), (_LEFT, parts), (_PARTS, parts)):
                _write(team + word, value)
            with code.loop(0, parts) as part:
                _write(team + _SLOTS + part, call.address.to("ptrtoint", "i64"))
            _write(team + _ROUND, _read(team + _ROUND) + 1)
            _claim(team, 0, size)
            spins = Cell(code.constant(0, "i64"))
            with code.repeat(lambda: _read(team + _LEFT) > 0):
                _spin(spins)
            gave_up.set(_read(team + _GAVE_UP))
        number.set(number.get() + 1 - gave_up.get())
    with code.when(leads.get()):
        _write(team + _ACTIVE, 0)
    return code.source(number.get())


def _serve() -> str:
    code = Code("serve", "ptr", "i64", "i64")
    team, (thread, size) = Pointer(code.parameters[0], "i64"), code.parameters[1:]
    seen, spins = Cell(code.constant(-1, "i64")), Cell(code.constant(0, "i64"))
    with code.repeat(lambda: (spins.get() < _IDLE_SPINS) | _read(team + _ACTIVE).differs(0)):
        _spin(spins)
        with code.when((now := _read(team + _ROUND)).differs(seen.get())):
            seen.set(now)
            _claim(team, thread, size)
            spins.set(code.constant(0, "i64"))
    return code.source()
