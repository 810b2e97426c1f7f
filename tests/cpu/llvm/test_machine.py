"""Compiling, in long and in forked processes."""

import os
import signal
import threading
import time

import pytest

from cudnnwrap.cpu.llvm import machine
from tests.cpu.llvm.compare import needs_llvm

pytestmark = needs_llvm


def test_compiling_frees_its_passes(monkeypatch):
    library = machine.machine()._llvm.ffi.lib
    freed, free = [], library.LLVMPY_DisposeNewModulePassManger
    monkeypatch.setitem(
        library._fntab, "LLVMPY_DisposeNewModulePassManger", lambda x: freed.append(free(x))
    )
    machine.machine()._image("define i64 @part() { ret i64 0 }")
    assert len(freed) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_compile_though_its_parent_was_compiling(monkeypatch):
    started, load = threading.Event(), machine.Machine._load

    def slowly(self, *arguments):
        started.set()
        time.sleep(0.1)
        return load(self, *arguments)

    monkeypatch.setattr(machine.Machine, "_load", slowly)
    first, second = (f"define i64 @forked() {{ ret i64 {n} }}" for n in (1, 2))
    (other := threading.Thread(target=machine.machine().compile, args=[first, "forked"])).start()
    started.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            os._exit(not machine.machine().compile(second, "forked").address)
        finally:
            os._exit(1)
    other.join()
    assert os.waitpid(child, 0)[1] == 0
