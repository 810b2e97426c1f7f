"""A second handler plays the other library; tests/parity does the same with PyTorch."""

import gc
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import cudnnwrap as cw

VECTOR = cw.TensorDescriptor((16,))


def through_cuda_interface(view):
    return SimpleNamespace(__cuda_array_interface__=view.__cuda_array_interface__, keeps=view)


def before_dlpack_1(view):
    return SimpleNamespace(
        __dlpack__=lambda stream: view.__dlpack__(stream=stream),
        __dlpack_device__=view.__dlpack_device__,
    )


@pytest.fixture(
    params=[lambda view: view, before_dlpack_1, through_cuda_interface],
    ids=["dlpack", "old", "cuda"],
)
def protocol(request, h):
    if request.param is through_cuda_interface and not h.info.asynchronous:
        assert not hasattr(h.allocate(64).view(VECTOR), "__cuda_array_interface__")
        return np.asarray
    return request.param


@pytest.mark.parametrize("dtype", cw.DataType)
def test_layout_memory_and_order_cross_over(h, make_handler, protocol, dtype):
    layout, other = cw.TensorDescriptor((2, 3, 4, 5), dtype, cw.TensorFormat.NHWC), make_handler()
    values = (np.arange(120).reshape(layout.shape) % 2).astype(dtype)
    with h.use_stream(h.create_stream()):
        buffer = h.buffer(values, layout)
    borrowed = other.borrow(protocol(buffer.view(layout)))
    assert (borrowed.address, borrowed.descriptor) == (buffer.address, layout)
    np.testing.assert_array_equal(borrowed.read(layout), values)
    borrowed.fill(0)
    del borrowed  # which waits for the fill
    assert not buffer.read(layout).astype(bool).any()


def test_exported_memory_is_kept_and_not_reused_under_its_reader(h, make_handler, protocol):
    other, buffer = make_handler(), h.buffer(np.ones(16), VECTOR)
    borrowed, copy = other.borrow(protocol(buffer.view(VECTOR))), other.allocate(64)
    buffer.close()
    h.buffer(np.zeros(16), VECTOR).read(VECTOR)
    h.close()
    copy.copy_from(borrowed)
    assert h.memory_stats().in_use > 0
    del borrowed
    assert copy.read(VECTOR).sum() == 16 and h.memory_stats().in_use == 0


def test_tensors_share_but_never_lend_what_others_need(h):
    def overwrite(tensor):
        h.borrow(tensor).fill(7, cw.DataType.FLOAT32)
        return tensor.numpy().tolist()

    variable = cw.Variable([1.0, 2.0])
    taken, shared = variable.detach(), cw.from_dlpack(variable)
    assert overwrite(variable) == shared.numpy().tolist() == [7, 7] and taken.numpy().tolist() == [
        1,
        2,
    ]
    assert overwrite(cw.ones(())) == 7 and overwrite(cw.ones(2)) == [7, 7]
    assert (cw.ones(()) + 1).item() == 2
    assert (cw.from_dlpack(taken[::-1]) * 2).numpy().tolist() == [4, 2]


def test_numpy_arrays_on_the_cpu(cpu):
    array = np.arange(24, dtype=np.float32).reshape(4, 6)
    alive, part = weakref.ref(array.base), array[::-1, 1::2]
    tensor = cw.from_dlpack(part)
    array[0, 1] = -1
    np.testing.assert_array_equal((tensor + 0).numpy(), part)
    assert np.shares_memory(np.from_dlpack(cw.from_dlpack(array)), array)
    del array, part
    assert alive() is not None
    del tensor
    gc.collect()
    assert alive() is None


def test_read_only_and_aliased_memory_is_not_written(cpu):
    fixed, array = np.ones(16, np.float32), np.ones((4, 4), np.float32)
    fixed.flags.writeable = False
    for write in (lambda b: b.fill(0), lambda b: b.write(fixed, VECTOR), cpu.cublas.scal(VECTOR)):
        with pytest.raises(ValueError, match="read-only"):
            write(cpu.borrow(fixed))
    square = cpu.borrow(array).descriptor
    with pytest.raises(ValueError, match="overlaps"):
        cpu.cublas.matmul(square, square)(*(cpu.borrow(array) for _ in "abc"))


def test_pinned_memory_is_the_hosts(h):
    staging = h.allocate(64, cw.MemoryKind.PINNED)
    staging.copy_from(h.buffer(np.full(16, 3), VECTOR))
    assert (
        np.from_dlpack(staging.view(VECTOR)).sum() == np.asarray(staging.view(VECTOR)).sum() == 48
    )


def test_what_cannot_be_shared_is_named(h):
    backwards = cw.TensorDescriptor((16,), strides=(-1,))
    cases = [
        (lambda: h.borrow([1.0]), "neither __dlpack__"),
        (lambda: h.borrow(np.ones(2, ">f4")), "byte order"),
        (lambda: h.borrow(h.allocate(64).view(backwards)), "negative strides"),
        (lambda: h.allocate(8).view(VECTOR), "too small"),
        (
            lambda: h.borrow(
                SimpleNamespace(
                    __cuda_array_interface__={
                        "data": (4096, False),
                        "shape": (1,),
                        "typestr": "<f4",
                    }
                )
            ),
            "another device",
        ),
    ]
    if h.info.asynchronous:
        cases.append((lambda: h.borrow(np.ones(2)), "is on the host"))
        cases.append((lambda: np.asarray(h.allocate(64).view(VECTOR)), "read"))
    for action, words in cases:
        with pytest.raises(cw.Error, match=words):
            action()


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_with_the_real_library_where_there_is_one(h, device, library):
    if device == "fake_gpu" or (library, device) == ("cupy", "cpu"):
        pytest.skip("needs the real device")
    with warnings.catch_warnings(action="ignore"):
        peer = pytest.importorskip(library)
    layout = cw.TensorDescriptor((2, 3, 4, 5), format=cw.TensorFormat.NHWC)
    values = np.arange(120, dtype=np.float32).reshape(layout.shape)
    buffer = h.buffer(values, layout)
    theirs = peer.from_dlpack(buffer.view(layout))
    assert theirs.tolist() == values.tolist()
    theirs += 1
    np.testing.assert_array_equal((cw.from_dlpack(theirs) * 1).numpy(), values + 1)
    np.testing.assert_array_equal(buffer.read(layout), values + 1)
