"""A forked child has its parent's handlers, but neither their threads nor their GPU."""

import gc
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reliability.children import in_child

LAYOUT = cw.TensorDescriptor((2,))


def test_a_gpu_handler_raises_before_any_native_call(fake_gpu):
    with cw.Handler("cuda") as h:
        x, w, double = cw.tensor([1.0, 2.0]), cw.Variable(1.0), cw.jit(lambda x: x * 2)
        buffer, event = h.buffer([1, 2], LAYOUT), h.stream.record()
        with h.capture() as graph:
            buffer.fill(0)
        assert [h.worker.submit(double, x).result().tolist() for _ in range(3)] == [[2, 4]] * 3
        images = cw.tensor(np.ones((1, 1, 2, 2), np.float32))
        uses = [
            *(x.numpy, lambda: x + x, lambda: x @ x, lambda: cw.conv2d(images, images)),
            *(lambda: double(x), lambda: w.assign(2), lambda: cw.tensor(3), cw.normal),
            *(lambda: h.allocate(1 << 20), buffer.fill, lambda: buffer.read(LAYOUT), graph.replay),
            *(lambda: h.curand.uniform(LAYOUT)(buffer), lambda: h.cublas.scal(LAYOUT)(buffer)),
            *(h.sync, h.sync_device, h.set_device, h.create_stream, event.sync),
            *(lambda: h.worker.submit(int).result(), h.close),
        ]

        def child():
            before = fake_gpu.calls.copy()
            for use in uses:
                with pytest.raises(cw.DeviceError, match=r"after fork.*'spawn'"):
                    use()
            # Descriptors are host memory.
            return [name for name in fake_gpu.calls - before if "Desc" not in name]

        assert in_child(child) == []
        assert double(x).tolist() == [2, 4]


def test_a_cpu_handler_goes_on_with_new_threads(cpu):
    def total():
        return cpu.worker.submit(lambda: cw.exp(np.zeros(1 << 20)).sum().item()).result()

    assert total() == 1 << 20
    assert in_child(total) == 1 << 20
    assert in_child(lambda: (cpu.close(), cpu.closed)) == (None, True)


@contextmanager
def in_the_middle_of(call, stop_in):
    """Runs `call` on a thread, and holds that where it reaches the function `stop_in`."""
    arrived, may_go_on = threading.Event(), threading.Event()

    def hold(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == stop_in:
            arrived.set()
            may_go_on.wait()

    def run():
        sys.settrace(hold)
        call()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        assert arrived.wait(60)
        yield
    finally:
        may_go_on.set()
        thread.join()


@pytest.mark.parametrize(
    "stop_in", ["Steps.__call__", "Pool._grow", "Kernel.expressions", "simplify", "user"]
)
def test_no_lock_of_another_thread_makes_the_child_hang(stop_in):
    def user(x):
        return x * 2

    user.__code__ = user.__code__.replace(co_qualname="user")
    x, double = np.ones(3, np.float32), cw.jit(user)

    def child():
        try:
            outcome = double(held).tolist()
        except cw.StateError as error:
            outcome = "forked" in str(error)
        with cw.Handler("cpu"):
            return outcome, cw.jit(user)(x).tolist(), gc.isenabled()

    with cw.Handler("cpu"):
        held = cw.tensor(x)
        with in_the_middle_of(lambda: double(held), stop_in):
            outcome, *others = in_child(child)
        assert outcome in ([2, 2, 2], True) and others == [[2, 2, 2], True]
        assert double(held).tolist() == [2, 2, 2]
