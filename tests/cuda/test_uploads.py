"""Uploads reuse their pinned blocks and their events."""

import numpy as np

import cudnnwrap as cw

ROW = cw.TensorDescriptor((50_001,))


def test_small_uploads_keep_their_values_as_the_blocks_go_round(fake_gpu):
    with cw.Handler("cuda") as h:
        buffers = [h.buffer(np.full(ROW.shape, n), ROW) for n in range(100)]
        assert fake_gpu.calls["cuEventRecord"] < 25 and fake_gpu.calls["cuMemHostAlloc"] <= 9
        with h.use_stream(h.create_stream()):
            buffers += [h.buffer(np.full(ROW.shape, n), ROW) for n in range(100, 120)]
        for n, buffer in enumerate(buffers):
            assert (buffer.read(ROW) == n).all()


def test_ordering_streams_makes_no_event_for_each_call(fake_gpu):
    with cw.Handler("cuda") as h:
        side, a, b = h.create_stream(), h.buffer(np.ones(ROW.shape), ROW), h.allocate(ROW.nbytes)
        for _ in range(50):
            b.copy_from(a, stream=side)
            a.copy_from(b)
        assert fake_gpu.calls["cuEventCreate"] < 10 < 100 <= fake_gpu.calls["cuEventRecord"]
        assert (a.read(ROW) == 1).all()


def test_free_memory_counts_what_the_pool_caches(fake_gpu):
    with cw.Handler("cuda") as h:
        before, buffer = h.free_memory(), h.allocate(1 << 20)
        assert h.free_memory() == before - (1 << 20)
        buffer.close()
        assert h.free_memory() == before
    with cw.Handler("cuda", memory_limit=1 << 20) as h:
        assert h.free_memory() == 1 << 20
