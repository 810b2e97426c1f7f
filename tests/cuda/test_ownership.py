"""Each native object has one owner, and finalizers disturb nobody, whenever they run."""

import dataclasses
import gc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.base.lifetime import sentinel
from cudnnwrap.cuda import ownership
from cudnnwrap.cuda.ownership import destroy_postponed
from tests.fake_gpu import FakeGPU
from tests.fake_gpu.card import H100

VECTOR = cw.TensorDescriptor((1000,))
ONES = np.ones(1000, np.float32)


def drop_in_a_cycle(*objects):
    cycle = [*objects]
    cycle.append(cycle)


def test_a_tensor_that_dies_in_a_cycle_leaves_its_block_usable(h):
    drop_in_a_cycle(cw.tensor(ONES))
    gc.collect()
    reserved = h.memory_stats().reserved
    again = cw.tensor(2 * ONES)
    assert h.memory_stats().reserved == reserved and again.sum().item() == 2000


class Model:
    def __init__(self):
        self.weight = cw.Variable(ONES)
        self.step = cw.jit(self._step)  # a cycle

    def _step(self, x):
        return (self.weight * x).sum()


def test_a_jitted_method_that_dies_in_a_cycle_leaves_its_blocks_usable(h):
    for value in (1, 2, 3):
        assert Model().step(value * ONES).item() == 1000 * value
        gc.collect()


@pytest.mark.parametrize("own_handler", [False, True])
def test_a_users_finalizer_still_finds_everything_in_its_cycle(h, own_handler):
    seen = []

    class Saver:
        def __del__(self):
            other = self.handler.buffer(0 * ONES, VECTOR)
            self.scale(self.buffer, alpha=3)
            seen.append((self.buffer.read(VECTOR).sum(), other.address == self.buffer.address))

    handler = cw.Handler(h.device) if own_handler else h
    buffer, scale = handler.buffer(ONES, VECTOR), handler.cublas.scal(VECTOR)
    saver = Saver()  # the youngest, so the collector comes to it last
    saver.handler, saver.buffer, saver.scale, saver.cycle = handler, buffer, scale, saver
    del handler, buffer, scale, saver
    gc.collect()
    assert seen == [(3000, False)]


def test_the_collector_does_not_see_a_sentinel():
    assert not gc.is_tracked(sentinel())


def test_work_on_a_dropped_stream_is_not_waited_for_until_its_kernel_goes(fake_gpu):
    with cw.Handler("cuda") as h:
        buffer = h.buffer(ONES, VECTOR)
        with h.use_stream(h.create_stream()):
            h.kernels.elementwise(lambda x: x + 1, VECTOR)(buffer, buffer)
        gc.collect()
        assert fake_gpu.calls["cuStreamDestroy"] == 1 and not fake_gpu.executed["kernel"]
        h.kernels.close()  # forgets the kernel
        h.trim()
        gc.collect()
        assert fake_gpu.calls["cuModuleUnload"] == fake_gpu.executed["kernel"] == 1


@contextmanager
def another_librarys_capture(fake_gpu, stream=None):
    """In the strictest mode, which is PyTorch's default."""
    cu = fake_gpu.import_driver()
    own = stream is None and cu.cuStreamCreate(1)[1]
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert not cu.cuStreamBeginCapture(own or stream, mode)[0]
    yield
    status, graph = cu.cuStreamEndCapture(own or stream)
    assert not status
    cu.cuGraphDestroy(graph)
    if own:
        cu.cuStreamDestroy(own)


def everything_that_a_handler_can_own(lender):
    def allocator(nbytes):
        return lender.allocate(nbytes).view(cw.TensorDescriptor((nbytes,), cw.DataType.UINT8))

    h = cw.Handler("cuda")
    x, w = cw.TensorDescriptor((2, 4, 6, 6)), cw.FilterDescriptor((4, 4, 3, 3))
    operations = [
        h.cudnn.convolution_forward(cw.ConvolutionDescriptor(), x, w),
        h.kernels.elementwise(lambda value: value + 1, x),
        h.cublas.dot(VECTOR),
    ]
    with h.capture() as graph:
        for operation in operations:
            operation(*(h.allocate(each.nbytes) for each in operation.operands.values()))
    borrowed = h.borrow(lender.buffer(ONES, VECTOR).view(VECTOR))
    for stream in h.create_stream(), h.borrow_stream(lender.stream):
        with h.use_stream(stream):
            graph.replay()
            h.curand.uniform(VECTOR)(borrowed)
    pinned = h.allocate(8, cw.MemoryKind.PINNED)
    return h, graph, borrowed, pinned, cw.Handler("cuda", allocator=allocator).allocate(8)


def test_no_finalizer_breaks_another_librarys_capture(fake_gpu):
    with cw.Handler("cuda") as lender:
        objects = everything_that_a_handler_can_own(lender)
        fake_gpu.calls.clear()
        with another_librarys_capture(fake_gpu):
            del objects
            while gc.collect():
                pass
        for freeing in ("cuMemFree", "cuMemFreeHost", "cuModuleUnload", "cuGraphExecDestroy"):
            assert fake_gpu.calls[freeing]
        assert not fake_gpu.calls["cuCtxSynchronize"] + fake_gpu.calls["cudnnDestroy"]
    assert fake_gpu.calls["cudnnDestroy"] == 3  # the dropped handlers' went with the lender's


def test_no_finalizer_breaks_a_capture_of_our_own_stream(fake_gpu):
    with cw.Handler("cuda") as h:
        h.allocate(8)
        with another_librarys_capture(fake_gpu, h.stream.handle):
            h.trim()
        assert fake_gpu.live()["device memory"] == 1
    assert not fake_gpu.live()["device memory"]


def test_the_collector_never_starts_under_the_capture_lock(fake_gpu):
    """A user's finalizer may want a pool's lock, whose holder may be waiting for this one."""
    held, thresholds = [], gc.get_threshold()

    def note(phase, info):
        held.append(ownership._capture_lock._is_owned())

    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        with cw.Handler("cuda") as h:
            with h.capture():
                h.allocate(8).fill(0)
            h.trim()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert held and not any(held)


def test_what_holds_borrowed_memory_can_be_printed(h, make_handler):
    """Debuggers and test runners print whatever they find, and the host cannot read a GPU."""
    lender = make_handler()
    borrowed = h.borrow(lender.buffer(ONES, VECTOR).view(VECTOR))
    block, region = borrowed._allocation.block, borrowed.view(VECTOR)._region
    assert not isinstance(block.owner, np.ndarray)
    assert "array(" not in repr([region, block if h.info.asynchronous else None, block.owner])


@pytest.mark.usefixtures("fake_gpu")
@pytest.mark.parametrize("concurrent", [True, False])
def test_no_kernel_runs_while_the_host_may_touch_managed_memory_that_forbids_it(concurrent):
    device = FakeGPU(card=dataclasses.replace(H100, concurrent_managed_access=concurrent))
    with device.installed(), cw.Handler("cuda", memory=cw.MemoryKind.UNIFIED) as h:
        buffer, other = h.buffer(ONES, VECTOR), h.buffer(ONES, VECTOR)
        scale = h.cublas.scal(VECTOR)
        with h.use_stream(h.create_stream()):
            scale(other, alpha=2)
        part = np.asarray(buffer.view(VECTOR))[:2]
        assert device.busy() == concurrent
        scale(other, alpha=2)
        assert device.busy() == concurrent and part.tolist() == [1, 1]
        alive = weakref.ref(part)
        del part
        scale(other, alpha=2)
        assert alive() is None and device.busy()
        del buffer, other, scale
    destroy_postponed()
    assert not device.violations
