"""Fixtures for the tests of the compiled routines."""

import functools

import pytest

from cudnnwrap.cpu.llvm import machine


@pytest.fixture(params=[(64, 32), (32, 16), (16, 32)], ids=["AVX-512", "AVX2", "NEON"])
def any_processor(request, monkeypatch):
    """Tiles and vectors as other processors get them. The instructions are still this one's."""
    if request.param[0] > machine.machine().vector_bytes:
        pytest.skip("its vectors are wider than this processor's")
    for name, value in zip(("vector_bytes", "registers"), request.param):
        monkeypatch.setattr(machine.machine(), name, value)


@pytest.fixture(params=["native", "avx512", "avx2", "neon tiles"])
def any_instructions(request):
    """The machine, held to each instruction set that it can run. NEON only lends its tiles."""
    own = machine.machine()
    held = own if request.param == "native" else _held(request.param)
    if request.param in ("avx512", "avx2") and held._target == own._target:
        pytest.skip("this processor has nothing beyond that")
    yield _use(held)
    _use(own)


def _use(target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "Machine", lambda max_isa: target)
        machine.machine.cache_clear()
        return machine.machine()


@functools.cache
def _held(name):
    if name != "neon tiles":
        return machine.Machine(name)
    narrow = machine.Machine("avx512")
    narrow.vector_bytes, narrow.registers = 16, 32
    return narrow
