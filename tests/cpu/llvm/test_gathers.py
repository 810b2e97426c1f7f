"""Loads that are shuffled from whole vectors give the elements that a gather would."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnnwrap as cw
from cudnnwrap.cpu import kernels
from cudnnwrap.library.calls.generic_loops import exact_loops
from cudnnwrap.library.calls.tensors import AddTensor
from tests.cpu.llvm.compare import check, compiled, needs_llvm
from tests.reference import sample

pytestmark = needs_llvm
EXTENTS = st.sampled_from([2, 3, 15, 16, 17, 50])
TYPES = st.sampled_from([np.float32, np.float16, np.int32, np.uint8, np.float64])


def numbered(shape, dtype):
    return (np.arange(np.prod(shape)) % 251).astype(dtype).reshape(shape)


@settings(max_examples=8)
@given(st.lists(EXTENTS, min_size=2, max_size=4), TYPES, st.data())
def test_any_transpose(any_processor, shape, dtype, data):
    order = data.draw(st.permutations(range(len(shape))).filter(lambda x: x[-1] < len(x) - 1))
    x = numbered(shape, dtype)
    (copied,) = compiled(lambda x: [x.transpose(*order).ravel() + 1], x)
    np.testing.assert_array_equal(copied, x.transpose(order).ravel() + 1)


@pytest.mark.parametrize("step", [2, 3, 4, -1, -4])
@pytest.mark.parametrize("length", [40, 64, 65, 203])
def test_small_strides_up_to_the_ends_of_the_memory(length, step):
    x = numbered((length,), np.float32)
    taken, total = compiled(lambda x: [x[::step] * 2, x[::step].sum()], x)
    np.testing.assert_array_equal(taken, x[::step] * 2)
    assert total == x[::step].sum()


def test_changing_sizes(cpu, monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_COMPILING", 0)
    for rows, columns in np.random.default_rng(0).integers(2, 90, (24, 2)).tolist():
        x = numbered((rows, columns), np.float32)
        np.testing.assert_array_equal(cw.tensor(x).T.ravel().numpy(), x.T.ravel())
        np.testing.assert_array_equal((cw.tensor(x)[:, ::2] + 1).numpy(), x[:, ::2] + 1)


@pytest.mark.parametrize("width", [9, 30, 333])
def test_resampling_whose_lanes_are_close_or_far(width):
    def resized(x):
        return [
            cw.interpolate(x, (5, width), mode="bilinear", antialias=smooth)
            for smooth in (False, True)
        ]

    check(resized, sample((2, 3, 7, 150), np.float32), tolerance=1e-4)


def beside_unreadable_pages(values, at_end):
    """A copy of the array that starts, or ends, where a read would crash the process."""
    page = mmap.PAGESIZE
    room = values.nbytes + -values.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
        )
    start = page + at_end * (room - values.nbytes)
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize("at_end", [False, True])
def test_in_place_and_with_no_read_outside_the_memory(cpu, at_end):
    for shape in [(3, 20), (19, 37)]:
        x = beside_unreadable_pages(numbered(shape, np.float32), at_end)
        for view in x.T, x[:, ::3], x[::-1, ::-2]:
            y = beside_unreadable_pages(np.ones(view.shape, np.float32), at_end)
            total, other = cpu.borrow(y), cpu.borrow(view)
            (kernel,), _ = exact_loops(AddTensor(other.descriptor, total.descriptor), 1.0, 1.0)
            compiled_add = cpu.fastest(cpu.kernels.loop(kernel))
            assert compiled_add.method == "compiled"
            compiled_add(other, total)
            np.testing.assert_array_equal(y, view + 1)


@pytest.mark.parametrize("width", [5, 37, 64])
def test_padded_windows_along_rows(any_processor, width):
    def pooled(x):
        return cw.max_pool2d(x, 3, 1, 1), cw.avg_pool2d(x, 5, 1, 2), cw.max_pool2d(x, 2, 1, 1, 2)

    check(pooled, sample((2, 3, 6, width), np.float32))
