"""Compiled convolutions and matrix products."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnnwrap as cw
from cudnnwrap.cpu.llvm.products import NativeConvolution, NativeMatmul
from cudnnwrap.library.calls.matmul import Matmul
from tests.cpu.llvm.compare import all_directions, check, needs_llvm
from tests.cpu.llvm.operations import check_convolution, compiled_sources, descriptor_of, run
from tests.reference import sample

pytestmark = needs_llvm


@settings(max_examples=10)
@given(st.data())
def test_any_convolution(any_processor, data):
    def draw(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(dimensions)]

    dimensions, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 1, 2, 19]))
    channels, filters = (
        data.draw(st.sampled_from([1, 1, 3, 16, 35, 70][: 3 if groups > 2 else 6])) for _ in "ab"
    )
    taps, stride, dilation, padding = draw(1, 3), draw(1, 3), draw(1, 2), draw(0, 3)
    extents = [(n - 1) * gap + more for n, gap, more in zip(taps, dilation, draw(1, 6))]
    dtype = data.draw(st.sampled_from([np.float32, np.float64]))
    x = sample((data.draw(st.integers(1, 3)), channels * groups, *extents), dtype)
    w = sample((filters * groups, channels, *taps), dtype, 1)
    convolve = getattr(cw, f"conv{dimensions}d")
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    check(
        all_directions(convolve, **options), x, w, tolerance=2e-6 if dtype is np.float32 else 1e-13
    )


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((9, 3, 40, 37), (20, 3, 5, 5), {"stride": 2}),
        ((5, 40, 33, 31), (24, 40, 1, 1), {}),
        ((2, 200, 9, 9), (130, 200, 3, 3), {"padding": 1}),
        ((4, 40, 30, 30), (40, 1, 3, 3), {"groups": 40, "padding": 1}),
    ],
)
def test_convolutions_in_many_parts(x, w, options):
    check(all_directions(cw.conv2d, **options), sample(x, np.float32), sample(w, np.float32, 1))


@settings(max_examples=10)
@given(st.data())
def test_any_matrix_product(any_processor, data):
    m, k, n = (data.draw(st.sampled_from([4, 7, 16, 33, 100, 1300])) for _ in "mkn")
    batch = data.draw(st.sampled_from([(), (3,)])) if m * k * n < 1e6 else ()
    transpose_a, transpose_b = data.draw(st.booleans()), data.draw(st.booleans())
    a = sample((*batch, *(m, k)[:: -1 if transpose_a else 1]), np.float32)
    b = sample((*batch, *(k, n)[:: -1 if transpose_b else 1]), np.float32, 1)
    check(
        lambda a, b: [
            (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b)
        ],
        a,
        b,
    )


def test_matrix_products_of_all_sizes_and_layouts_share_their_code(any_processor, monkeypatch):
    sources, rng = compiled_sources(monkeypatch), np.random.default_rng(0)
    with cw.Handler("cpu") as h:
        for number in range(60):
            m, k, n = (int(size) for size in rng.integers(4, 140, 3))
            m, k = (m * 9, k) if number % 10 == 1 else (m, k * 30) if number % 10 == 2 else (m, k)
            a, b = (
                rng.integers(-4, 5, (1 + number % 3, *shape)).astype(np.float32)
                for shape in [(m, k), (k, n)]
            )
            a, b = (x.mT.copy().mT if rng.random() < 0.5 else x for x in (a, b))
            call = Matmul.checked(descriptor_of(a), descriptor_of(b))
            c = run(NativeMatmul(h.cublas._runtime, call), a, b)
            np.testing.assert_array_equal(c, a @ b)
    assert len(sources) <= 2  # the product, and the sum after a split depth


def test_convolutions_of_all_sizes_and_settings_share_their_code(any_processor, monkeypatch):
    sources, rng = compiled_sources(monkeypatch), np.random.default_rng(0)
    kinds = [(1, 3, 20), (1, 40, 70), (1, 70, 9), (2, 5, 17), (37, 1, 1), (70, 1, 1), (18, 1, 2)]
    with cw.Handler("cpu"):
        for groups, channels, filters in kinds * 4:
            taps, stride, padding = (rng.integers(1, 4, 2).tolist() for _ in range(3))
            settings = cw.ConvolutionDescriptor([n - 1 for n in padding], stride, groups=groups)
            x = (int(rng.integers(1, 5)), groups * channels, *rng.integers(3, 40, 2).tolist())
            check_convolution(
                NativeConvolution, settings, x, (groups * filters, channels, *taps), rng
            )
    assert len(sources) <= 6  # three products, the sum after a split depth, padding and zeroing
