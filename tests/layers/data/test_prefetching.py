import itertools
import threading
import time

import ml_dtypes
import numpy as np
import pytest

import cudnnwrap as cw
from layers.data import Arrays, DataError, Dataset, prefetch, prefetching, uploading


@pytest.fixture
def data():
    images = np.random.default_rng(0).integers(0, 256, (18, 3, 4, 5), np.uint8)
    return Dataset(images, np.arange(18))


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("layers-")]


def endless(made):
    for number in itertools.count():
        made.append(threading.current_thread())
        yield np.full((2, 3), number, np.float32), np.array([number, number])


@pytest.mark.parametrize("track_streams", [True, False])
def test_batches_keep_their_values_and_types(make_handler, data, track_streams):
    with make_handler(track_streams=track_streams) as h:
        fetched = list(prefetch(data.batches(4), h))
        for batch, plain in zip(fetched, data.batches(4), strict=True):
            for got, wanted in zip(batch, plain, strict=True):
                assert isinstance(got, cw.Tensor) == h.info.asynchronous
                np.testing.assert_array_equal(np.asarray(got), wanted, strict=True)


def test_a_jitted_step_takes_them(h, data):
    step = cw.jit(lambda images, labels: images.sum(axis=(1, 2, 3)) + labels)
    results = [step(*batch) for batch in prefetch(data.batches(4), h)]
    ((images, labels),) = data.batches(18)
    got = np.concatenate([result.numpy() for result in results])
    np.testing.assert_allclose(got, images.sum(axis=(1, 2, 3)) + labels, atol=1e-4)


def test_the_handler_need_not_be_current(make_handler, data):
    handler = make_handler()
    with cw.Handler("cpu"):
        one = cw.Variable(1.0, handler=handler)
        got = [(one * images).numpy() for images, _ in prefetch(data.batches(9), handler)]
    np.testing.assert_array_equal(np.concatenate(got), next(data.batches(18))[0])


def test_an_error_arrives_after_the_batches_before_it(h):
    def failing():
        yield from itertools.islice(endless([]), 3)
        raise DataError("the fourth")

    seen = []
    with pytest.raises(DataError, match="the fourth"):
        for _, labels in prefetch(failing(), h):
            seen.append(int(labels[0]))
    assert seen == [0, 1, 2] and not our_threads()


def test_it_runs_a_little_ahead_until_it_is_closed(h):
    made = []
    batches = prefetch(endless(made), h)
    next(batches)
    assert our_threads() == made[:1]
    batches.close()
    assert len(made) <= 3 and not our_threads()


def test_an_interrupt_leaves_no_thread(h):
    with pytest.raises(KeyboardInterrupt):
        for _ in prefetch(endless([]), h):
            raise KeyboardInterrupt
    assert not our_threads()


def test_memory_stays_flat(h):
    used = [h.memory_stats().in_use for _ in itertools.islice(prefetch(endless([]), h), 20)]
    assert used[-1] == used[3]


def test_images_in_memory_need_no_thread_on_the_cpu(cpu, data):
    assert [our_threads() for _ in prefetch(data.batches(9), cpu)] == [[], []]


@pytest.mark.parametrize("track_streams", [True, False])
@pytest.mark.parametrize("kind", ["pictures", "arrays", "any batches"])
@pytest.mark.long
def test_large_batches_keep_their_values(make_handler, monkeypatch, track_streams, kind):
    for module in prefetching, uploading:
        monkeypatch.setattr(module, "LEAST_BYTES_TO_OVERLAP", 1)
    images = np.random.default_rng(0).integers(0, 256, (41, 3, 8, 9), np.uint8)

    def batches():
        if kind == "any batches":  # which grow, and have an empty part
            return [(images[:n], images[:0], [n]) for n in range(1, 30, 2)]
        data = Dataset(images, np.arange(41), augment=True)
        data = Arrays(images.astype(ml_dtypes.bfloat16), images > 9) if kind == "arrays" else data
        return data.batches(2, np.random.default_rng(0))

    with make_handler(track_streams=track_streams) as h:
        for batch, plain in zip(list(prefetch(batches(), h)), batches(), strict=True):
            for got, wanted in zip(batch, plain, strict=True):
                np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted), strict=True)
    assert not our_threads()


def test_large_batches_reuse_events_and_pinned_memory(fake_gpu):
    data = Arrays(np.zeros((48, 1 << 19), np.uint8))
    with cw.Handler("cuda") as h:
        counts = [fake_gpu.calls.copy() for _ in prefetch(data.batches(2), h)]
    each = {name: count / 4 for name, count in (counts[18] - counts[14]).items()}
    assert each["cuMemcpyAsync"] == 2 and sum(each.values()) <= 26
    assert not each.keys() & {"cuEventCreate", "cuMemHostAlloc", "cuMemAlloc"}


def test_several_batches_are_made_at_once():
    together = threading.Barrier(3, timeout=30)

    def meet(image, generator):
        together.wait()
        return image

    data = Dataset(np.zeros((3, 1, 2, 2), np.uint8), [0, 1, 2], augment=meet)
    data.streamed = True
    stored = prefetching.StoredPass.of(data.batches(1, np.random.default_rng(0)))
    assert sorted(targets["labels"].item() for _, targets in stored.batches(None)) == [0, 1, 2]


def decoded_by(function):
    """A generator of batches whose two pictures each go through `function` on a decoding thread."""
    data = Dataset(np.zeros((8, 1, 96, 96), np.uint8), np.arange(8), augment=function)
    yield from data.batches(2, np.random.default_rng(0))


def test_a_generator_goes_on_after_it_was_prefetched(cpu):
    started = threading.Event()

    def late():
        yield None, None
        started.set()
        time.sleep(0.1)  # until `close` is under way
        yield from decoded_by(lambda image, generator: image)

    batches = prefetch(source := late(), cpu)
    next(batches)
    assert started.wait(30)
    batches.close()
    assert len(list(source)) == 3


def test_a_decoding_thread_may_close_it(cpu):
    """As the garbage collector does with one that was dropped in a cycle."""
    numbers, may_close, closed = itertools.count(), threading.Event(), threading.Event()

    def closing(image, generator):
        if next(numbers) == 2 and may_close.wait(30):
            batches.close()
            closed.set()
        return image

    batches = prefetch(decoded_by(closing), cpu)
    next(batches)
    may_close.set()
    assert closed.wait(30)
    for thread in our_threads():
        thread.join()
