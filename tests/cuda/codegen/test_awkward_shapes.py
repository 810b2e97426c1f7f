"""Kernels on odd sizes, strides and orders, against NumPy. The fake GPU checks every access."""

import math
import re
from unittest import mock

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.base.descriptors import dense, strided
from cudnnwrap.cuda.codegen.launches import render_launches
from cudnnwrap.cuda.codegen.short_rows import ShortRows, WholeRows
from cudnnwrap.cuda.codegen.statements import schedule_of
from cudnnwrap.cuda.codegen.tiles import Tiles
from cudnnwrap.cuda.nvrtc import Nvrtc
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.formulas.pooling import WindowAxis, overlap_sum
from tests.cuda.codegen.test_generic_kernels import (
    KERNELS,
    assert_same_bits,
    family,
    loop_over,
    results,
    softmax,
    statistics,
)
from tests.fake_gpu.memory import Memory
from tests.tools import need_cuda_wheels

F16, BF16, F32 = cw.DataType.FLOAT16, cw.DataType.BFLOAT16, cw.DataType.FLOAT32
TYPES = [cw.DataType.UINT8, F16, BF16, F32, cw.DataType.FLOAT64, cw.DataType.INT64]
MULTIPROCESSORS = 2
"""So few that small kernels get the forms of large ones."""


@pytest.fixture
def h(fake_gpu, monkeypatch):
    with cw.Handler("cuda") as handler:
        monkeypatch.setattr(handler.kernels._context, "multiprocessors", MULTIPROCESSORS)
        yield handler


def small_numbers(random, layout):
    """Their sums are exact in every type."""
    return random.integers(0, 100, layout.shape).astype(layout.dtype.dtype)


def random_layout(random, shape, dtype, plain=False):
    """In any order. Unless it is `plain` it may have gaps, reversed axes and a low alignment."""
    strides, step = [0] * len(shape), 1
    for axis in random.permutation(len(shape)):
        strides[axis] = step * (1 if plain or random.random() < 0.8 else -1)
        step *= shape[axis] + (0 if plain else int(random.choice([0, 0, 1, 8])))
    alignment = 16 if plain or random.random() < 0.7 else dtype.itemsize
    return strided(shape, dtype, tuple(strides), alignment)


def sum_and_copy(order, a, b, total, copy):
    builder, loop = loop_over(order, 2, a=a, b=b, total=total, copy=copy)
    loop.store("total", loop.load("a") + loop.load("b"))
    loop.store("copy", loop.load("a"))
    return builder.kernels()[0]


def check_sum_and_copy(h, random, order, *layouts):
    kernel = sum_and_copy(order, *layouts)
    a, b = (small_numbers(random, layout) for layout in layouts[:2])
    total, copy = results(h, h.kernels.loop(kernel), [a, b])
    np.testing.assert_array_equal(total.astype(float), a.astype(float) + b.astype(float))
    np.testing.assert_array_equal(copy.astype(float), a.astype(float))
    return schedule_of(kernel, MULTIPROCESSORS)


def transpose(shape, order, dtype):
    y = dense(shape, dtype)
    builder, loop = loop_over(y, x=dense(shape, dtype, order), y=y)
    loop.store("y", loop.load("x"))
    return builder.kernels()[0]


def test_a_transpose_goes_through_tiles(h):
    kernel = transpose((136, 259), (1, 0), F16)
    assert isinstance(schedule_of(kernel, MULTIPROCESSORS), Tiles)
    x = small_numbers(np.random.default_rng(0), kernel.operands[0])
    np.testing.assert_array_equal(results(h, h.kernels.loop(kernel), [x])[0], x)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(0, 24, 2))
def test_operands_in_any_orders(h, seed):
    random = np.random.default_rng(seed)
    shape = [int(random.choice([2, 3, 7, 8, 24, 49, 64, 65])) for _ in range(seed % 3 + 1)]
    shape.append(-(-40_000 // math.prod(shape) // 8) * 8 + 8 + seed // 12)
    shape = tuple(int(n) for n in random.permutation(shape))
    types = [TYPES[seed // 2 % 6]] * 2 + [TYPES[n] for n in random.integers(6, size=2)]
    layouts = [random_layout(random, shape, dtype, plain=seed % 4 < 2) for dtype in types]
    check_sum_and_copy(h, random, dense(shape, F32), *layouts)


@pytest.mark.long
def test_a_padded_transpose_reads_through_tiles(h):
    x, y = dense((200, 180), F32, (1, 0)), dense((203, 180), F32)
    builder, loop = loop_over(y, x=x, y=y)
    row = loop.index[0] - 2
    inside = (row >= 0) & (row < 200)
    loop.store("y", where(inside, loop.load("x", (where(inside, row, 0), loop.index[1])), -1))
    (kernel,) = builder.kernels()
    assert schedule_of(kernel, MULTIPROCESSORS).loads
    array = small_numbers(np.random.default_rng(0), x)
    expected = np.pad(array, [(2, 1), (0, 0)], constant_values=-1)
    np.testing.assert_array_equal(results(h, h.kernels.loop(kernel), [array])[0], expected)


@pytest.mark.long
def test_tiles_and_reductions_share_a_launch_and_its_shared_memory(h):
    kernels = [transpose((190 + n, 200), (1, 0), F32) for n in range(4)] + [softmax(3, 2000)]
    together = h.kernels.launch_together(tuple(kernels))
    arrays = [small_numbers(np.random.default_rng(0), kernel.operands[0]) for kernel in kernels]
    for kernel, x, y in zip(kernels, arrays, results(h, together, arrays), strict=True):
        np.testing.assert_array_equal(y, results(h, h.kernels.loop(kernel), [x])[0])


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_odd_rows_are_vectors_between_edges(h, seed):
    random, dtype = np.random.default_rng(seed), TYPES[seed % 4]
    shape = int(random.integers(1, 4)), int(random.integers(2, 12)), 257 + 2 * seed
    pitch = shape[2] + int(random.integers(1, 9))
    sign = -1 if seed % 3 == 0 else 1
    layouts = [
        strided(shape, dtype, ((pitch + 8 * n) * shape[1] + 8, sign * (pitch + 8 * n), 1))
        for n in range(4)
    ]
    assert check_sum_and_copy(h, random, dense(shape, F32), *layouts).ragged


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1501, 3), F32), ((13, 9, 49), BF16), ((41, 101), TYPES[0])], ids=str
)
def test_narrow_accesses_are_repeated(h, shape, dtype):
    x = dense(shape, dtype)
    bias = strided(shape, dtype, (0,) * (len(shape) - 1) + (1,))
    random = np.random.default_rng(0)
    kernel = sum_and_copy(x, x, bias, x, x)
    a, b = small_numbers(random, x), np.broadcast_to(np.arange(shape[-1]) % 100, shape)
    total, copy = results(h, h.kernels.loop(kernel), [a, b])
    np.testing.assert_array_equal(total.astype(float), a.astype(float) + b)
    np.testing.assert_array_equal(copy, a)
    assert schedule_of(kernel, MULTIPROCESSORS).repeats > 1


@pytest.mark.long
@pytest.mark.parametrize("divisor", [2, 3])
def test_a_thread_takes_the_neighbours_that_share_a_quotient(h, divisor):
    x, y = dense((10, 12, 64), F32), dense((10 * divisor, 12 * divisor, 64), F32)
    builder, loop = loop_over(y, x=x, y=y)
    index = [apply("_quotient", i, divisor) for i in loop.index[:2]]
    loop.store("y", loop.load("x", (*index, loop.index[2])))
    (kernel,) = builder.kernels()
    assert (1, divisor) in schedule_of(kernel, MULTIPROCESSORS).unrolled
    array = small_numbers(np.random.default_rng(0), x)
    expected = array.repeat(divisor, 0).repeat(divisor, 1)
    np.testing.assert_array_equal(results(h, h.kernels.loop(kernel), [array])[0], expected)


@pytest.mark.long
def test_a_thread_copies_the_taps_of_two_rows_of_windows(h):
    x, y = dense((22, 43, 4), F16), dense((20, 40, 3, 4, 4), F16)
    builder, loop = loop_over(y, x=x, y=y)
    row, column, down, across, channel = loop.index
    loop.store("y", loop.load("x", (row + down, column + across, channel)))
    (kernel,) = builder.kernels()
    assert dict(schedule_of(kernel, MULTIPROCESSORS).unrolled) == {0: 2, 2: 3}
    array = small_numbers(np.random.default_rng(0), x)
    expected = np.lib.stride_tricks.sliding_window_view(array, (3, 4, 4))[:, :, 0]
    np.testing.assert_array_equal(results(h, h.kernels.loop(kernel), [array])[0], expected)


def check_statistics(h, x, axes):
    y = dense(tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)), F32)
    builder, loop = loop_over(x, 4, x=x, sum=y, max=y, min=y, m2=y)
    for kind in ("sum", "max", "min", "m2"):
        loop.store(kind, loop.load("x").astype(F32).reduce(kind, loop.axes(axes)))
    (kernel,) = builder.kernels()
    array = np.random.default_rng(0).integers(0, 250, x.shape)
    total, most, least, m2 = results(h, h.kernels.loop(kernel), [array])
    np.testing.assert_array_equal(total, array.sum(axes, keepdims=True))
    np.testing.assert_array_equal(most, array.max(axes, keepdims=True))
    np.testing.assert_array_equal(least, array.min(axes, keepdims=True))
    expected = array.var(axes, keepdims=True) * x.size / y.size
    np.testing.assert_allclose(m2, expected, rtol=1e-5, atol=1e-2)
    return schedule_of(kernel, MULTIPROCESSORS)


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [((3, 50_257), (1,), BF16), ((70_001,), (0,), F32), ((5, 3, 257), (0, 2), F16)],
    ids=str,
)
def test_reductions_of_odd_rows(h, shape, axes, dtype):
    assert check_statistics(h, dense(shape, dtype), axes).ragged


@pytest.mark.long
@pytest.mark.parametrize("seed", range(7))
def test_reductions_of_any_layout(h, seed):
    random = np.random.default_rng(seed)
    shape = tuple(int(n) for n in random.permutation([random.choice([3, 10, 32]), 7, 129 + seed]))
    axes = tuple(axis for axis in range(3) if (seed % 7 + 1) >> axis & 1)
    check_statistics(h, random_layout(random, shape, TYPES[seed % 4], plain=seed % 2), axes)


@pytest.mark.long
@pytest.mark.parametrize(("columns", "dtype"), [(37, BF16), (67, TYPES[0]), (19, F32)], ids=str)
def test_the_last_vector_of_odd_columns_overlaps(h, columns, dtype):
    assert check_statistics(h, dense((701, columns), dtype), (0,)).overlap


@pytest.mark.long
@pytest.mark.parametrize(("m", "n", "dtype"), [(6601, 10, F32), (341, 197, F16)], ids=str)
def test_short_rows_pass_through_shared_memory(h, m, n, dtype):
    kernel = softmax(m, n, dtype)
    assert len(ShortRows.of(kernel, schedule_of(kernel, MULTIPROCESSORS)).copies) == 2
    x = np.random.default_rng(0).normal(size=(m, n)).astype(dtype.dtype)
    power = np.exp(x.astype(float))
    expected = power / power.sum(1, keepdims=True)
    np.testing.assert_allclose(results(h, h.kernels.loop(kernel), [x])[0], expected, 2e-3, 1e-7)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [TYPES[0], F16, F32], ids=str)
@pytest.mark.parametrize("direction", [1, -1])
def test_loads_at_every_alignment_stay_within_their_operand(h, dtype, direction):
    x, y = strided((19, 24), dtype, (25, direction)), dense((19, 24), dtype)
    builder, loop = loop_over(y, x=x, y=y)
    loop.store("y", loop.load("x"))
    operation = h.kernels.loop(builder.kernels()[0])
    assert "cw_load_unaligned" in operation.source
    array, memory = small_numbers(np.random.default_rng(0), x), np.zeros(x.nbytes, np.uint8)
    x.view(memory)[...] = array
    source, target = h.buffer(memory, dense(memory.shape, TYPES[0])), h.allocate(y.nbytes)
    # The pool rounds its blocks up, which would hide a read just beyond the end.
    exact = sorted((b.address, b.address + n) for b, n in [(source, x.nbytes), (target, y.nbytes)])
    with mock.patch.object(Memory, "ranges", return_value=np.array(exact, np.uint64)):
        operation(source, target)
        np.testing.assert_array_equal(target.read(y), array)


def pooling_gradient_sums(height, width):
    """For each channel, the sum of the gradient of windows of 3 by 3, at a stride of 2."""
    axes = tuple(WindowAxis(n, 3, 2, 1, 1, (n + 1) // 2) for n in (height, width))
    g = dense((8, *(axis.count for axis in axes)), F32, (1, 2, 0))
    x = dense((8, height, width), F32, (1, 2, 0))
    builder, loop = loop_over(x, 2, g=g, dx=x, total=dense((8, 1, 1), F32))
    dx = overlap_sum(axes, loop.index, lambda index: loop.load("g", index[:3]))
    loop.store("dx", dx)
    loop.store("total", dx.reduce("sum", loop.axes((1, 2))))
    return builder.kernels()[0]


@pytest.mark.long
@pytest.mark.parametrize("sizes", [(12, 14), (41, 43)], ids=str)
def test_the_gradient_of_overlapping_windows_is_summed_two_by_two(h, sizes):
    kernel = pooling_gradient_sums(*sizes)
    assert len(schedule_of(kernel, MULTIPROCESSORS).unrolled) == 2
    g = small_numbers(np.random.default_rng(0), kernel.operands[0])
    padded = np.zeros((8, sizes[0] + 3, sizes[1] + 3))
    for row, column in np.ndindex(3, 3):
        padded[:, row::2, column::2][:, : g.shape[1], : g.shape[2]] += g
    dx, total = results(h, h.kernels.loop(kernel), [g])
    np.testing.assert_array_equal(dx, padded[:, 1:-2, 1:-2])
    np.testing.assert_array_equal(total, dx.sum((1, 2), keepdims=True))
    assert_same_bits(h, family(pooling_gradient_sums, 9, 11)(*sizes))


def test_the_tail_of_a_row_of_more_than_two_billion_is_found_in_64_bits():
    need_cuda_wheels()
    length, first_of_tail = (1 << 31) + 17, (1 << 31) + 8
    source, _ = render_launches([transpose((length,), (0,), BF16)], 132)
    offsets = re.findall(rb"add\.s64\s+%\w+, %\w+, (-?\d{10,});", Nvrtc(999).compile(source))
    assert set(map(int, offsets)) == {first_of_tail * BF16.itemsize}


def test_a_maximum_finds_a_nan_in_the_head_the_body_and_the_tail(h):
    kernel = statistics(4, 301, (1,))
    x = np.ones((4, 301))
    x[0, 300] = x[1, 0] = x[2, 150] = np.nan
    np.testing.assert_array_equal(
        results(h, h.kernels.loop(kernel), [x])[1].flat, [np.nan] * 3 + [1]
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["half rows", "columns"])
def test_generic_kernels_cut_odd_rows_as_exact_ones_do(h, name):
    sized = family(KERNELS[name], 5, 7)
    for shape in [(9, 127), (9, 129), (9, 258), (5, 1001), (2, 20_001), (700, 37)]:
        assert_same_bits(h, sized(*shape))


@pytest.mark.long
@pytest.mark.parametrize("make", [softmax, lambda *a: transpose((1024, 1024), (1, 0), BF16)])
def test_the_accesses_have_16_bytes(make):
    need_cuda_wheels()
    ptx = Nvrtc(999).compile(render_launches([make(64, 50_257, BF16)], 132)[0])
    assert re.search(rb"ld\.global\S*\.v4\.[ub]32", ptx)
    assert re.search(rb"st\.global\S*\.v4\.[ub]32", ptx)


def rows_with_gaps(m, n, pitch, dtype):
    x = strided((m, n), dtype, (pitch, 1))
    return x, small_numbers(np.random.default_rng(0), x)


@pytest.mark.long
@pytest.mark.parametrize(
    ("n", "pitch", "padded", "dtype"),
    [(10, 16, 16, BF16), (21, 21, 24, F16), (3, 3, 8, TYPES[0]), (5, 8, 5, F32)],
    ids=str,
)
def test_short_rows_are_padded_through_shared_memory(h, n, pitch, padded, dtype):
    m = 70_001 // padded
    (x, array), y = rows_with_gaps(m, n, pitch, dtype), dense((m, padded), dtype)
    builder, loop = loop_over(y, x=x, y=y)
    row, column = loop.index
    inside = column < n
    loop.store("y", where(inside, loop.load("x", (row, where(inside, column, 0))), 7))
    (kernel,) = builder.kernels()
    assert isinstance(schedule_of(kernel, MULTIPROCESSORS), WholeRows)
    expected = np.pad(array.astype(float), [(0, 0), (0, padded - n)], constant_values=7)
    together = h.kernels.launch_together((softmax(6601, 10), kernel))
    ones = np.ones((6601, 10))
    tenths, shared = results(h, together, [ones, array])
    np.testing.assert_allclose(tenths, ones / 10, 1e-6)
    for found in shared, results(h, h.kernels.loop(kernel), [array])[0]:
        np.testing.assert_array_equal(found.astype(float), expected)


@pytest.mark.long
@pytest.mark.parametrize(
    ("n", "pitch", "dtype"), [(10, 16, BF16), (3, 3, F32), (21, 24, F16), (21, 21, F32)], ids=str
)
def test_a_label_is_found_in_the_copy_of_its_row(h, n, pitch, dtype):
    def make(m):
        x, column = strided((m, n), dtype, (pitch, 1)), dense((m, 1), F32)
        labels = strided((m, n), cw.DataType.INT64, (1, 0))
        builder, loop = loop_over(x, x=x, labels=labels, y=column)
        chosen = loop.load("x", (loop.index[0].astype(labels.dtype), loop.load("labels")))
        total = loop.load("x").astype(F32).reduce("sum", loop.axes((1,)))
        loop.store("y", total - chosen.astype(F32))
        return builder.kernels()[0]

    m, random = 70_001 // n, np.random.default_rng(0)
    kernel, generic = make(m), h.kernels.launch_generic((family(make, 5)(m),))
    assert ShortRows.of(kernel, schedule_of(kernel, MULTIPROCESSORS)).copies.keys() == {0}
    x, labels = random.normal(size=(m, n)).astype(dtype.dtype), random.integers(n, size=(m, 1))
    (found,) = results(h, h.kernels.loop(kernel), [x, labels])
    expected = x.astype(float).sum(1, keepdims=True) - np.take_along_axis(
        x.astype(float), labels, 1
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert results(h, generic, [x, labels])[0].tobytes() == found.tobytes()


@pytest.mark.long
def test_a_wider_operand_that_each_turn_loads_sets_the_width(h):
    def make(m):
        x, scale = dense((m, 7, 64), BF16), strided((m, 7, 64), F32, (64, 0, 1))
        builder, loop = loop_over(x, x=x, scale=scale, y=dense((1, 1, 64), F32))
        product = loop.load("x").astype(F32) * loop.load("scale")
        loop.store("y", product.reduce("sum", loop.axes((0, 1))))
        return builder.kernels()[0]

    assert schedule_of(make(90), MULTIPROCESSORS).width == 4
    assert_same_bits(h, family(make, 5)(90))


@pytest.mark.long
@pytest.mark.parametrize(("n", "dtype"), [(21, BF16), (72, F16), (37, F32)], ids=str)
def test_a_row_that_is_held_in_registers_has_the_generic_bits(h, n, dtype):
    assert_same_bits(h, family(lambda m: softmax(m, n, dtype), 5)(70_001 // n))


@pytest.mark.long
@pytest.mark.parametrize(("classes", "dtype"), [(21, F32), (10, BF16)], ids=str)
def test_the_loss_and_gradient_of_classes_for_each_pixel(h, classes, dtype):
    random = np.random.default_rng(0)
    x = random.integers(-2, 3, (2, 61, 59, 8)).astype(dtype.dtype)
    w = (random.integers(-2, 3, (classes, 8)) / 4).astype(dtype.dtype)
    labels = random.integers(classes, size=x.shape[:3])

    def loss(x, w, labels):
        scores = cw.conv2d(x.transpose(0, 3, 1, 2), w[..., None, None])
        return cw.cross_entropy(scores, labels, reduction="sum")

    value, gradient = cw.jit(cw.value_and_grad(loss))(*map(cw.tensor, (x, w, labels)))
    power, is_label = np.exp(x.astype(float) @ w.astype(float).T), np.eye(classes)[labels]
    softened = power / power.sum(-1, keepdims=True)
    tolerance = 2e-2 if dtype.is_half else 1e-5
    assert float(value) == pytest.approx(-(np.log(softened) * is_label).sum(), tolerance)
    expected = (softened - is_label) @ w.astype(float)
    np.testing.assert_allclose(gradient.numpy().astype(float), expected, atol=tolerance)
