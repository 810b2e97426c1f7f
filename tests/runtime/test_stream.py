"""The fake GPU runs a stream only when something waits for it, so a missing wait fails these."""

from types import SimpleNamespace

import numpy as np
import pytest

import cudnnwrap as cw

VECTOR = cw.TensorDescriptor((16,))


def filled(h, value):
    return h.buffer(np.full(16, value), VECTOR)


def value_of(buffer):
    (value,) = set(buffer.read(VECTOR).tolist())
    return value


def test_work_waits_for_the_last_writer(h):
    early, target = filled(h, 1), h.allocate(64)
    first, second = h.create_stream(), h.create_stream()
    with h.use_stream(first):
        middle = h.allocate(64)
        middle.copy_from(early)
    target.copy_from(middle, stream=second)
    assert value_of(target) == 1


def test_a_write_waits_for_readers(h):
    side, source, copy = h.create_stream(), filled(h, 1), h.allocate(64)
    copy.copy_from(source, stream=side)
    source.write(np.full(16, 2), VECTOR)
    assert (value_of(source), value_of(copy)) == (2, 1)


def test_memory_is_not_reused_under_a_reader(h):
    side, source, copy = h.create_stream(), filled(h, 1), h.allocate(64)
    copy.copy_from(source, stream=side)
    address = source.address
    del source
    successor = filled(h, 2)
    assert successor.address == address
    assert (value_of(successor), value_of(copy)) == (2, 1)


def test_pinned_memory_waits_for_its_copies(h):
    staging, targets = h.allocate(64, cw.MemoryKind.PINNED), [h.allocate(64) for _ in range(3)]
    for value, target in enumerate(targets):
        staging.write(np.full(16, value), VECTOR)
        target.copy_from(staging)
    staging.copy_from(targets[1])
    assert [value_of(x) for x in (staging, *targets)] == [1, 0, 1, 2]


def test_events_order_untracked_streams_and_tell_the_time(make_handler):
    h = make_handler(track_streams=False)
    side, source, copy = h.create_stream(), filled(h, 3), h.allocate(64)
    start = h.stream.record()
    side.wait(start)
    copy.copy_from(source, stream=side)
    end = side.record()
    h.stream.wait(side)
    assert value_of(copy) == 3
    assert 0 <= start.elapsed(end) < 10 and end.done


def test_a_graph_runs_only_when_replayed_and_on_present_values(h):
    source, target = filled(h, 1), filled(h, 0)
    with h.capture() as graph:
        target.copy_from(source)
    assert value_of(target) == 0
    for value, stream in ((2, h.stream), (3, h.create_stream())):
        source.write(np.full(16, value), VECTOR)
        with h.use_stream(stream):
            graph.replay()
        assert value_of(target) == value


def test_the_host_cannot_take_part_in_a_capture(h):
    buffer = filled(h, 1)
    for action in (h.sync, lambda: value_of(buffer), lambda: filled(h, 2)):
        with pytest.raises(cw.StateError, match="cannot be captured"), h.capture() as graph:
            action()
        with pytest.raises(cw.StateError, match="unfinished"):
            graph.replay()
    assert value_of(buffer) == 1


def test_wrong_streams_are_refused(h, make_handler):
    with pytest.raises(ValueError, match="another handler"):
        h.set_stream(make_handler().stream)
    with h.use_stream(h.create_stream()) as stream:
        stream.close()
        with pytest.raises(cw.StateError, match="stream is closed"):
            h.allocate(64).copy_from(h.allocate(64))


def test_one_stream_needs_no_events(fake_gpu):
    with cw.Handler("cuda") as h:
        source, target = filled(h, 1), h.allocate(64)
        fake_gpu.calls.clear()
        target.copy_from(source)
        assert set(fake_gpu.calls) == {"cuCtxSetCurrent", "cuMemcpyAsync"}


def test_setting_the_stream_moves_all_four_handles(make_handler):
    h = make_handler(track_streams=False)
    x, square = cw.TensorDescriptor((1, 16, 1, 1)), cw.TensorDescriptor((4, 4))
    a, b = h.allocate(64), h.allocate(64)
    h.set_stream(urgent := h.create_stream(cw.StreamPriority.HIGH))
    h.curand.normal(x, mean=-1, std=0)(a)
    h.kernels.elementwise(lambda value: value * 2, x)(a, b)
    h.cublas.matmul(square, square)(b, b, a)
    h.cudnn.activation_forward(cw.ActivationMode.CLIPPED_RELU, x)(a, b)
    assert value_of(b) == 6 and urgent.priority is cw.StreamPriority.HIGH


def test_a_borrowed_stream_outlives_the_borrower(make_handler):
    h, other = make_handler(), make_handler()
    if not h.info.asynchronous:
        with pytest.raises(ValueError, match="on the CPU"):
            h.borrow_stream(0)
        return
    handle = other.stream.handle
    for foreign in (
        other.stream,
        SimpleNamespace(ptr=handle),
        SimpleNamespace(cuda_stream=handle),
        0,
    ):
        source, target = filled(h, 4), filled(h, 0)
        with h.use_stream(h.borrow_stream(foreign)) as stream:
            with h.capture() as graph:
                target.copy_from(source)
            graph.replay()
        assert value_of(target) == 4 and stream.handle == (handle if foreign else 0)
    with pytest.raises(TypeError, match="a CUDA stream or its handle"):
        h.borrow_stream("default")
    h.close()
    assert value_of(filled(other, 5)) == 5
