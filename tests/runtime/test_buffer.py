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
