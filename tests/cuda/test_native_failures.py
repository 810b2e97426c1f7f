"""Native calls fail in turn: each gives a clear error, leaks nothing, and the handler closes."""

import gc
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from cudnnwrap.cuda.nvrtc import Nvrtc
from cudnnwrap.cuda.ownership import destroy_postponed
from tests.fake_gpu import FakeGPU
from tests.reference import sample
from tests.steps import training_step

pytestmark = pytest.mark.long

PRODUCT = str(Path(cw.__file__).parent)
DEPTH = 5
"""Calls count as one if the product's innermost frames, this many, are on the same lines."""


class FaultInjector:
    """Fails the first call that comes from a place which is not yet among `tried`."""

    def __init__(self, tried):
        self.tried, self.name, self.freeing = tried, None, False

    def __call__(self, name):
        if self.name:
            return False
        frame, frames = sys._getframe(), []
        while frame := frame.f_back:
            if frame.f_code.co_filename.startswith(PRODUCT):
                frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        if (place := (name, *frames[:DEPTH])) not in self.tried:
            self.tried.add(place)
            self.name, self.place = name, place
            self.freeing = "Destroy" in name or any(each[2] == "_destroy" for each in frames)
        return bool(self.name)


def train(wrap):
    """The losses of two steps, or else the error, by when the handler has been closed."""
    h = None
    try:
        with (h := cw.Handler("cuda", seed=1)):
            net = layers.Sequential(layers.Conv2d(2, 2, 3), layers.Flatten(), layers.Linear(8, 3))
            step = wrap(training_step(net, layers.SGD(net.parameters(), lr=0.1)))
            return [step(sample((2, 2, 4, 4), np.float32), np.arange(2)).item() for _ in range(2)]
    except cw.Error as error:
        return str(error)
    finally:
        assert h is None or h.closed


@pytest.fixture
def compiling_once(monkeypatch):
    compile, images = Nvrtc.compile, {}

    def remembered(compiler, source):
        if source not in images:
            images[source] = compile(compiler, source)
        return images[source]

    monkeypatch.setattr(Nvrtc, "compile", remembered)


@pytest.mark.usefixtures("compiling_once")
@pytest.mark.parametrize("wrap", [lambda step: step, cw.jit], ids=["plain", "jitted"])
def test_each_call_fails_in_turn(fake_gpu, wrap):
    expected, tried, faults = train(wrap), set(), []
    assert expected[1] < expected[0]
    while True:
        device, injector = FakeGPU(), FaultInjector(tried)
        device.fail_when(injector)
        with device.installed():
            outcome = train(wrap)
            gc.collect()
            destroy_postponed()
        if not injector.name:
            break
        # A call may be tried again or done another way, and a destructor has nobody to tell.
        clear = f"{injector.name} failed: CU" in str(outcome)
        if not (clear or outcome == pytest.approx(expected)):
            faults.append((injector.place, outcome))
        # Only what the failing call itself was to free may be left.
        if device.violations or device.live().total() > injector.freeing:
            faults.append((injector.place, device.violations, device.live()))
    assert not faults, "\n".join(map(str, faults))
    assert {place[0] for place in tried} == set(device.calls)


@pytest.mark.parametrize(
    "name", ["nvrtcCreateProgram", "nvrtcCompileProgram", "nvrtcGetCUBINSize", "nvrtcGetCUBIN"]
)
def test_the_compiler_fails(fake_gpu, monkeypatch, name):
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    failure = nvrtc.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY
    monkeypatch.setenv("CUDNNWRAP_CACHE", "")
    monkeypatch.setattr(nvrtc, name, lambda *arguments: (failure,))
    assert f"{name} failed: {failure.name}" in train(cw.jit)


@pytest.mark.usefixtures("fake_gpu")
def test_a_fault_on_the_gpu_is_explained_and_the_handler_closes():
    source = 'extern "C" __global__ void stray(float* x) { x[1 << 10] = 0; }'
    with FakeGPU().installed():  # its own, since nothing can be freed after a fault
        h, x = cw.Handler("cuda"), cw.TensorDescriptor((1,))
    buffer = h.allocate(x.nbytes)
    h.kernels.raw(source, "stray", [x])(buffer, grid=1, block=1)
    for wait in (h.sync, h.close):
        with pytest.raises(cw.LibraryError, match=r"ILLEGAL_ADDRESS; an earlier kernel"):
            wait()
    assert h.closed
    h.close()


def test_a_link_stub_is_no_driver(fake_gpu):
    fake_gpu.fail("cuInit", status=34)
    with cw.Handler("auto") as h:
        assert h.device == "cpu"


def test_only_a_missing_kernel_is_blamed_on_its_declaration(fake_gpu):
    fake_gpu.fail("cuModuleGetFunction")
    with cw.Handler("cuda") as h, pytest.raises(cw.LibraryError, match="cuModuleGetFunction"):
        h.kernels.raw('extern "C" __global__ void idle() {}', "idle", [])


def test_freeing_leaves_the_threads_context_as_it_was(fake_gpu):
    driver = fake_gpu.import_driver()
    with cw.Handler("cuda") as h:
        event, buffer = h.stream.record(), h.allocate(4)
        driver.cuCtxSetCurrent(0)
        del event, buffer
        h.trim()
        assert fake_gpu.calls["cuEventDestroy"] == fake_gpu.calls["cuMemFree"] == 1
        assert int(driver.cuCtxGetCurrent()[1]) == 0
