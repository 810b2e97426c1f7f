"""A forked child has its parent's handlers, but neither their threads nor their card."""

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reliability.children import in_child

LAYOUT = cw.TensorDescriptor((2,))


def test_a_gpu_handler_raises_before_any_native_call(standin):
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
            before = standin.calls.copy()
            for use in uses:
                with pytest.raises(cw.DeviceError, match=r"after fork.*'spawn'"):
                    use()
            # Descriptors are host memory.
            return [name for name in standin.calls - before if "Desc" not in name]

        assert in_child(child) == []
        assert double(x).tolist() == [2, 4]


def test_a_cpu_handler_goes_on_with_new_threads(cpu):
    def total():
        return cpu.worker.submit(lambda: cw.exp(np.zeros(1 << 20)).sum().item()).result()

    assert total() == 1 << 20
    assert in_child(total) == 1 << 20
    assert in_child(lambda: (cpu.close(), cpu.closed)) == (None, True)
