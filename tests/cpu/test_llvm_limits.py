"""The compiled routines at great lengths, in long processes, and under a user's wishes."""

import os
import signal
import threading
import time
import tracemalloc

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cpu.llvm import machine
from tests.reference import sample

pytestmark = pytest.mark.skipif(not machine.available(), reason="needs the cpu extra")


@pytest.mark.parametrize("shape", [(1, 3_000_001, 1, 1), (1, 500_000, 3, 1)])
def test_a_softmax_over_millions_adds_up_to_one(cpu, shape):
    x = cw.TensorDescriptor(shape)
    values, y = cpu.buffer(0.01 * sample(shape, np.float32), x), cpu.allocate(x.nbytes)
    cpu.cudnn.softmax_forward(x)(values, y)
    np.testing.assert_allclose(y.read(x).sum(1, np.float64), 1, rtol=3e-6)


def test_a_new_alpha_needs_no_new_routine(cpu, monkeypatch):
    sources, compile = set(), machine.Machine.compile
    layout, values = cw.TensorDescriptor((40_000,)), sample((40_000,), np.float32)
    scale, x = cpu.cublas.scal(layout), cpu.buffer(values, layout)
    scale(x, alpha=-1)  # the team has its routines now
    monkeypatch.setattr(
        machine.Machine, "compile", lambda self, *given: sources.add(given) or compile(self, *given)
    )
    values = -values
    for alpha in 0.1, -0.7, 3.0, 1e-3:
        scale(x, alpha=alpha)
        values *= np.float32(alpha)
    np.testing.assert_array_equal(x.read(layout), values)
    assert len(sources) == 1


def test_a_new_beta_keeps_no_new_copy_of_the_output(cpu):
    layout = cw.TensorDescriptor((300, 300))
    product = cpu.cublas.matmul(layout, layout)
    a, c = cpu.buffer(np.eye(300), layout), cpu.buffer(np.eye(300), layout)
    product(a, a, c, alpha=0.5, beta=0.5)
    tracemalloc.start()
    try:
        for n in range(1, 17):
            product(a, a, c, alpha=n / 32, beta=1 - n / 32)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(c.read(layout), np.eye(300))
    assert kept < layout.nbytes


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


def test_the_fastest_call_keeps_the_wishes_and_the_operands(cpu):
    x, w = cw.TensorDescriptor((1, 2, 5, 5)), cw.FilterDescriptor((2, 2, 3, 3))

    def fastest(**wishes):
        settings = cw.ConvolutionDescriptor(padding=1)
        return cpu.fastest(cpu.cudnn.convolution_forward(settings, x, w, **wishes))

    assert fastest().method == "compiled"
    assert fastest(algorithm="im2col").method == "im2col"
    limit = fastest(algorithm="im2col").workspace_size
    assert fastest(workspace_limit=limit).workspace_size <= limit
    gemv = cpu.cublas.gemv(cw.TensorDescriptor((5, 3)), cw.TensorDescriptor((3,)))
    assert cpu.fastest(gemv).operands == gemv.operands


def test_interpolation_loses_no_gradient_where_float32_cannot_count_the_cells(cpu):
    def resized(x):
        return cw.interpolate(x, 25_000_000, mode="linear")

    y, pull = cw.vjp(resized, cw.ones((1, 1, 9_000_000)))
    total = pull(cw.ones(y.shape))[0].numpy().sum(dtype=np.float64)
    np.testing.assert_allclose(total, y.size, rtol=1e-7)
