"""Compiled products in each type and instruction set, against float64."""

import dataclasses

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cpu.llvm.products import NativeConvolution, NativeMatmul, RoundingMatmul
from cudnnwrap.cpu.llvm.winograd import Winograd
from cudnnwrap.cpu.numpy.convolution import CpuConvolution
from cudnnwrap.library.calls.convolution import Convolution, Direction
from cudnnwrap.library.calls.matmul import Matmul
from tests.cpu.llvm.compare import needs_llvm
from tests.cpu.llvm.operations import before_a_guard_page, descriptor_of, run

pytestmark = [needs_llvm, pytest.mark.long]
BFLOAT16 = cw.DataType.BFLOAT16.dtype
SIZES = [1, 2, 3, 5, 16, 17, 31, 48, 49, 64, 65, 100, 131]


def integers(rng, shape, dtype, order):
    """They add exactly in float32, so a result has only its last rounding."""
    stored = rng.integers(-4, 5, np.take(shape, order)).astype(dtype)
    return before_a_guard_page(stored.transpose(np.argsort(order)))


def check_matrix_products(runtime, dtype, make=NativeMatmul):
    rng = np.random.default_rng(0)
    for number in range(80):
        m, k, n = (int(size) for size in rng.choice(SIZES, 3))
        m, k = {1: (m + 500, k), 2: (m, k + 1200), 3: (m, k + 4700)}.get(number % 10, (m, k))
        n += 300 * (number % 7 == 1)
        a, b = (
            integers(rng, (1 + number % 2, *shape), dtype, (0, *rng.permutation([1, 2])))
            for shape in [(m, k), (k, n)]
        )
        c = run(make(runtime, Matmul.checked(descriptor_of(a), descriptor_of(b))), a, b)
        wanted = (a.astype(float) @ b.astype(float)).astype(dtype)
        assert (c == wanted).all(), (a.shape, a.strides, b.shape, b.strides)


def check_convolution(runtime, make, settings, x, w, dtype, rng, tolerance=0):
    order = (0, *range(2, len(x)), 1)
    shapes = {"x": x, "w": w, "y": settings.output_shape(x, w)}
    arrays = {name: integers(rng, shape, dtype, order) for name, shape in shapes.items()}
    wide = {name: array.astype(float) for name, array in arrays.items()}
    for direction in Direction:
        call = Convolution.checked(direction, settings, *map(descriptor_of, arrays.values()))
        exact = dataclasses.replace(call, **{name: descriptor_of(wide[name]) for name in wide})
        inputs = direction.value[:2]
        wanted = run(CpuConvolution(runtime, exact, False), *map(wide.get, inputs))
        found = run(make(runtime, call), *map(arrays.get, inputs)).astype(float)
        error = np.abs(found - wanted.astype(dtype).astype(float)).max()
        assert error <= tolerance * np.abs(wanted).max(), call


def test_bfloat16_matrix_products(any_instructions, cpu):
    check_matrix_products(cpu.cublas._runtime, BFLOAT16)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_matrix_products_of_other_types(cpu, dtype):
    check_matrix_products(cpu.cublas._runtime, dtype)


def test_float32_factors_that_may_be_rounded(cpu):
    check_matrix_products(cpu.cublas._runtime, np.float32, RoundingMatmul)


def test_bfloat16_convolutions(any_instructions, cpu):
    rng = np.random.default_rng(1)
    kinds = [(1, 3, 20), (1, 40, 70), (1, 135, 9), (2, 5, 17), (37, 1, 1), (8, 4, 4), (18, 1, 2)]
    for number, (groups, channels, filters) in enumerate(kinds * 3):
        axes = 1 + number % 3
        taps, stride, padding, gaps = (rng.integers(1, 4, axes).tolist() for _ in range(4))
        settings = cw.ConvolutionDescriptor([n - 1 for n in padding], stride, gaps, groups)
        extents = rng.integers(7, [900, 40, 12][axes - 1], axes).tolist()
        x, w = (1 + number % 2, groups * channels, *extents), (groups * filters, channels, *taps)
        check_convolution(cpu.cudnn._runtime, NativeConvolution, settings, x, w, BFLOAT16, rng)


@pytest.mark.parametrize(("x", "filters"), [((2, 32, 21, 18), 16), ((1, 16, 7, 5), 48)])
def test_winograd_reads_and_writes_bfloat16(cpu, monkeypatch, x, filters):
    monkeypatch.setattr("cudnnwrap.cpu.llvm.winograd.NativeConvolution", None)
    arguments = cw.ConvolutionDescriptor(1), x, (filters, x[1], 3, 3), BFLOAT16
    make, rng = (lambda *given: Winograd(*given, 4)), np.random.default_rng(2)
    check_convolution(cpu.cudnn._runtime, make, *arguments, rng, tolerance=2**-7)


@pytest.mark.parametrize("rows", [1, 7])
def test_special_values_stay_in_their_rows(any_instructions, cpu, rows):
    """An odd depth ends in half a pair, whose other half must not be the next row's."""
    for value in (np.nan, np.inf, 2.0**-130):
        a, b = np.zeros((rows + 1, 33), BFLOAT16), np.ones((20, 33), BFLOAT16).T
        a[-1, 0] = value
        call = Matmul.checked(descriptor_of(a), descriptor_of(b))
        c = run(NativeMatmul(cpu.cublas._runtime, call), a, b).astype(float)
        assert not c[:-1].any()
        is_flushed = value < 1 and any_instructions.has_bfloat16
        np.testing.assert_array_equal(c[-1], 0 if is_flushed else value)


def test_scaling_comes_before_the_rounding(cpu):
    a = np.full((96, 96), 32, np.float16)
    layout = descriptor_of(a)
    product, c = cpu.cublas.matmul(layout, layout), cpu.buffer(a, layout)
    product(cpu.buffer(a, layout), cpu.buffer(a, layout), c, alpha=1 / 1024, beta=1)
    assert (c.read(layout) == 96 + 32).all()  # the product alone is beyond float16's range


def test_rounding_to_bfloat16_is_numpys_in_every_class(any_instructions, cpu):
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    x = (high | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32).ravel()
    found = cw.tensor(x).astype(cw.DataType.BFLOAT16).numpy()
    with np.errstate(invalid="ignore"):
        wanted = np.where(np.isnan(x), 0x7FC0, x.astype(BFLOAT16).view(np.uint16))
    np.testing.assert_array_equal(found.view(np.uint16), wanted)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_depthwise_convolutions_read_nothing_of_their_padding(cpu, dtype):
    rng = np.random.default_rng(3)
    for number in range(30):
        axes, groups = 1 + number % 3, int(rng.choice([2, 16, 37, 130]))
        taps, stride, gaps = (rng.integers(1, n, axes).tolist() for n in (11 - 2 * axes, 4, 3))
        padding = rng.integers(0, 5, (axes, 2)).tolist()
        extents = [(n - 1) * gap + int(rng.integers(1, 9)) for n, gap in zip(taps, gaps)]
        settings = cw.ConvolutionDescriptor(padding, stride, gaps, groups)
        x, w = (2, groups, *extents), (groups, 1, *taps)
        check_convolution(cpu.cudnn._runtime, NativeConvolution, settings, x, w, dtype, rng)
