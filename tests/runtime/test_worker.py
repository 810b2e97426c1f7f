import threading
import time

import numpy as np
import pytest

import cudnnwrap as cw


def test_results_exceptions_and_nested_submits(h):
    def outer(value):
        inner = h.worker.submit(threading.current_thread)
        return inner.done() and inner.result(), cw.tensor(value) * 2

    thread, tensor = h.worker.submit(outer, value=3.0).result(timeout=60)
    assert thread not in (False, threading.current_thread())
    assert tensor.handler is h and tensor.item() == 6
    failed = h.worker.submit(lambda: h.worker.submit(lambda: 1 / 0)).result(timeout=60)
    for future in (failed, h.worker.submit(lambda: 1 / 0)):
        assert isinstance(future.exception(timeout=60), ZeroDivisionError)


def test_a_shared_worker_lasts_until_its_last_handler_closes(make_handler):
    first = make_handler()
    worker = first.worker
    with make_handler(worker=worker) as second:
        assert second.worker is worker and worker.submit(cw.current_handler).result() is second
        late = worker.submit(lambda: (time.sleep(0.05), first.allocate(8).nbytes)[1])
        first.close()
        assert late.result(timeout=0) == 8 and worker.submit(int).result() == 0
    with pytest.raises(cw.StateError, match="has stopped"):
        worker.submit(int)
    with pytest.raises(TypeError, match="another handler's worker"):
        make_handler(worker=threading.current_thread())


def test_the_worker_and_the_caller_can_use_the_handles_together(h):
    x, w = cw.TensorDescriptor((2, 4, 8, 8)), cw.FilterDescriptor((4, 4, 1, 1))

    def convolve(value):
        with h.use_stream(h.create_stream()):
            forward, y = (
                h.cudnn.convolution_forward(cw.ConvolutionDescriptor(), x, w),
                h.allocate(x.nbytes),
            )
            forward(h.buffer(np.full(x.shape, value), x), h.buffer(np.ones(w.shape), w), y)
            return set(y.read(x).flat)

    theirs = [h.worker.submit(convolve, value) for value in range(30)]
    ours = [convolve(-value) for value in range(30)]
    assert ours == [{-4 * value} for value in range(30)]
    assert [future.result(timeout=60) for future in theirs] == [{4 * value} for value in range(30)]
