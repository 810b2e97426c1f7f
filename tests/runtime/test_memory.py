import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import sample

VECTOR = cw.TensorDescriptor((64,))


@pytest.mark.parametrize("dtype", cw.DataType)
@pytest.mark.parametrize("memory", [cw.MemoryKind.DEVICE, cw.MemoryKind.PINNED])
def test_what_is_written_is_read(h, dtype, memory):
    descriptor = cw.TensorDescriptor((2, 3, 4, 5), dtype, cw.TensorFormat.NHWC)
    values = (np.arange(120).reshape(descriptor.shape) % 7).astype(dtype)
    buffer = h.allocate(descriptor.nbytes, memory)
    buffer.write(values, descriptor)
    result = buffer.read(descriptor)
    assert result.dtype == values.dtype and result.flags.c_contiguous
    np.testing.assert_array_equal(result, values)
    in_memory = buffer.read(cw.TensorDescriptor((2, 4, 5, 3), dtype))
    np.testing.assert_array_equal(in_memory, values.transpose(0, 2, 3, 1))


def test_arrays_may_change_at_once_even_if_large(h):
    descriptor = cw.TensorDescriptor((3_000_001,))
    values = np.arange(descriptor.size, dtype=np.float32)
    buffer = h.buffer(values, descriptor)
    values += 1
    np.testing.assert_array_equal(buffer.read(descriptor) + 1, values)


def test_slices_share_memory_and_keep_it(h):
    buffer = h.buffer(np.arange(64), VECTOR)
    part, pair = buffer.slice(8, 8), cw.TensorDescriptor((2,))
    part.write([-1, -2], pair)
    assert buffer.read(VECTOR)[1:5].tolist() == [1, -1, -2, 4]
    buffer.close()
    buffer.close()
    h.buffer(np.zeros(64), VECTOR)
    assert part.read(pair).tolist() == [-1, -2]


def test_the_pool_reuses_and_counts(h):
    address = h.allocate(1 << 20).address
    assert h.memory_stats() == cw.MemoryStats(in_use=0, peak=1 << 20, reserved=1 << 20)
    again = h.allocate(1 << 20)
    assert again.address == address and h.memory_stats().in_use == 1 << 20


def test_the_cache_stays_bounded(h):
    for megabytes in range(8, 72):
        h.allocate(megabytes << 20)
    assert h.memory_stats().reserved <= 3 * h.memory_stats().peak


def test_out_of_memory_names_the_size_and_does_no_harm(h):
    with pytest.raises(MemoryError, match="1,152,921,504,606,846,976 bytes") as caught:
        h.allocate(1 << 60)
    assert isinstance(caught.value, cw.Error)
    assert h.buffer(np.ones(64), VECTOR).read(VECTOR).sum() == 64


def test_buffers_can_be_read_after_close(h):
    buffer = h.buffer(sample((64,), np.float32), VECTOR)
    h.close()
    np.testing.assert_array_equal(buffer.read(VECTOR), sample((64,), np.float32))
    with pytest.raises(cw.StateError, match="closed"):
        buffer.write(np.zeros(64), VECTOR)


def test_wrong_transfers_are_refused(h):
    buffer, whole = h.allocate(256), cw.TensorDescriptor((2,), cw.DataType.UINT8)
    for action, words in [
        (lambda: buffer.write(np.zeros(63), VECTOR), r"shape \(63,\)"),
        (lambda: buffer.write([1.5, 2], whole), "uint8 cannot hold"),
        (lambda: buffer.write([1, 256], whole), "uint8 cannot hold"),
        (lambda: buffer.write(["a", "b"], whole), "real numbers"),
        (lambda: buffer.read(cw.TensorDescriptor((65,))), "too small"),
        (lambda: buffer.read((64,)), "must be a TensorDescriptor"),
        (lambda: buffer.copy_from(h.allocate(257)), "too small"),
        (lambda: buffer.copy_from(buffer.slice(8)), "overlap"),
        (lambda: buffer.slice(250, 8), "exceeds"),
        (lambda: h.allocate(-1), "at least 0"),
        (lambda: h.allocate(8, memory=1), "MemoryKind.DEVICE, MemoryKind.PINNED"),
    ]:
        with pytest.raises(cw.Error, match=words):
            action()


@pytest.mark.parametrize("memory", [cw.MemoryKind.DEVICE, cw.MemoryKind.PINNED])
@pytest.mark.parametrize("dtype", [dtype for dtype in cw.DataType if dtype.name != "BOOL"])
def test_fill(h, dtype, memory):
    layout = cw.TensorDescriptor((13,), dtype)
    buffer = h.allocate(layout.nbytes, memory)
    buffer.fill()
    buffer.slice(dtype.itemsize, 11 * dtype.itemsize).fill(3, dtype)
    assert buffer.read(layout).tolist() == [0, *[3] * 11, 0]


def test_a_limit_frees_the_cache_first_and_trim_frees_it_on_request(make_handler):
    h, megabyte = make_handler(memory_limit=4 << 20), 1 << 20
    h.allocate(3 * megabyte)
    kept = h.allocate(2 * megabyte)
    with pytest.raises(MemoryError, match=r"3,145,728 bytes.*2,097,152 in use.*4,194,304"):
        h.allocate(3 * megabyte)
    h.allocate(2 * megabyte)
    assert h.memory_stats() == cw.MemoryStats(kept.nbytes, 4 * megabyte, 4 * megabyte)
    h.trim()
    assert h.memory_stats().reserved == kept.nbytes


def test_a_full_card_frees_the_cache_and_tries_again(fake_gpu):
    with cw.Handler("cuda") as h:
        h.allocate(1 << 20)
        fake_gpu.fail("cuMemAlloc")
        assert h.allocate(2 << 20).nbytes == h.memory_stats().reserved


def test_a_users_allocator(make_handler):
    lender, sizes = make_handler(), []

    def allocator(nbytes):
        sizes.append(nbytes)
        if nbytes > 1 << 20:
            raise MemoryError
        return (
            lender.allocate(nbytes + 8)
            .slice(8)
            .view(cw.TensorDescriptor((nbytes,), cw.DataType.UINT8))
        )

    h = make_handler(allocator=allocator)
    for value in (1, 2):
        assert h.buffer(np.full(64, value), VECTOR).read(VECTOR).sum() == 64 * value
    assert len(sizes) == 1 and h.allocate(8).address % 256 == 0 and lender.memory_stats().in_use
    with pytest.raises(cw.OutOfMemoryError):
        h.allocate(2 << 20)
    assert lender.memory_stats().in_use == 0
    with pytest.raises(ValueError, match="the allocator must give"):
        make_handler(allocator=lambda nbytes: allocator(16)).allocate(64)


@pytest.mark.managed
def test_unified_memory(make_handler):
    with make_handler(memory=cw.MemoryKind.UNIFIED) as h:
        buffer = h.buffer(np.ones(64), VECTOR)
        h.cublas.scal(VECTOR)(buffer, alpha=3)
        shared = np.asarray(buffer.view(VECTOR))
        shared[0] += 1
        assert h.unified and buffer.memory is cw.MemoryKind.UNIFIED
        assert buffer.read(VECTOR)[:2].tolist() == [4, 3] and (cw.ones(3) * 2).sum().item() == 6
        h.make_not_unified()
        assert not h.unified and h.allocate(8).memory is cw.MemoryKind.DEVICE


def test_unified_memory_never_exceeds_the_card(fake_gpu):
    with cw.Handler("cuda", memory=cw.MemoryKind.UNIFIED) as h, pytest.raises(MemoryError):
        h.allocate(5 << 30)
    assert not fake_gpu.calls["cuMemAllocManaged"]
