"""Fixtures for the tests of the compiled routines."""

import pytest

from cudnnwrap.cpu.llvm import machine


@pytest.fixture(params=[(64, 32), (32, 16), (16, 32)], ids=["AVX-512", "AVX2", "NEON"])
def any_processor(request, monkeypatch):
    """Tiles and vectors as other processors get them. The instructions are still this one's."""
    if request.param[0] > machine.machine().vector_bytes:
        pytest.skip("its vectors are wider than this processor's")
    for name, value in zip(("vector_bytes", "registers"), request.param):
        monkeypatch.setattr(machine.machine(), name, value)
