"""Generic kernels on the fake GPU: one source for all sizes, with the exact kernel's bits."""

import re
from unittest import mock

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.base.descriptors import dense, strided
from cudnnwrap.base.sizes import SizeScope
from cudnnwrap.base.templates import Template
from cudnnwrap.cuda.codegen.geometry import Geometry
from cudnnwrap.cuda.codegen.launches import launch_fraction, render_launches
from cudnnwrap.cuda.kernels import CudaKernels
from cudnnwrap.cuda.nvrtc import Nvrtc
from cudnnwrap.ir.expr import scalar
from cudnnwrap.ir.generic import GenericKernel
from cudnnwrap.library.calls.loops import KernelBuilder
from tests.tools import need_cuda_wheels

F16, F32, F64 = cw.DataType.FLOAT16, cw.DataType.FLOAT32, cw.DataType.FLOAT64
I32, I64 = cw.DataType.INT32, cw.DataType.INT64
MULTIPROCESSORS = 132


def loop_over(layout, outputs=1, **operands):
    builder = KernelBuilder(operands, outputs, 1.0, 0.0)
    return builder, builder.over(layout)


def broadcast(m, n, dtype=F32):
    x = dense((m, n), dtype)
    builder, loop = loop_over(x, x=x, bias=dense((n,), dtype), y=x)
    loop.store("y", loop.load("x") * (1 / m) + loop.load("bias", loop.index[1:]) - n)
    return builder.kernels()[0]


def reversed_and_transposed(m, n):
    y = dense((m, n), F64)
    builder, loop = loop_over(y, x=strided((m, n), F64, (-1, m)), y=y)
    loop.store("y", loop.load("x") / (m * n))
    return builder.kernels()[0]


def statistics(m, n, axes, dtype=F32):
    x = dense((m, n), dtype)
    y = dense(tuple(1 if axis in axes else x.shape[axis] for axis in (0, 1)), F32)
    builder, loop = loop_over(x, 3, x=x, sum=y, max=y, m2=y)
    for kind in ("sum", "max", "m2"):
        loop.store(kind, loop.load("x").reduce(kind, loop.axes(axes)))
    return builder.kernels()[0]


def softmax(m, n, dtype=F32):
    x = dense((m, n), dtype)
    builder, loop = loop_over(x, x=x, y=x)
    power = cw.exp(loop.load("x") - loop.load("x").reduce("max", (1,)))
    loop.store("y", power / power.reduce("sum", (1,)))
    return builder.kernels()[0]


def gather(m, n):
    """A flattened copy of a transposed matrix, which divides each position."""
    y = dense((m * n,), F32)
    builder, loop = loop_over(y, x=strided((m, n), F32, (1, m)), y=y)
    loop.store("y", loop.load("x", (loop.index[0] // n, loop.index[0] % n)))
    return builder.kernels()[0]


def division(divisor, dtype):
    x = dense((1000,), dtype)
    builder, loop = loop_over(x, 2, x=x, quotient=x, remainder=x)
    loop.store("quotient", loop.load("x") // divisor)
    loop.store("remainder", loop.load("x") % divisor)
    return builder.kernels()[0]


KERNELS = {
    "broadcast": broadcast,
    "columns": lambda m, n: statistics(m, n, (0,)),
    "rows": lambda m, n: statistics(m, n, (1,)),
    "everything": lambda m, n: statistics(m, n, (0, 1)),
    "half rows": lambda m, n: statistics(m, n, (1,), F16),
    "half broadcast": lambda m, n: broadcast(m, n, F16),
    "softmax": softmax,
    "reversed": reversed_and_transposed,
    "gather": gather,
}


def family(make, *examples):
    """The function from sizes to the SizedKernel of `make` for them."""

    def build(symbols):
        return None, GenericKernel(make(*symbols)).sized()

    return Template(examples, build).fill


def results(h, operation, arrays=None):
    random = np.random.default_rng(0)
    arrays = arrays or [random.normal(1, 1, layout.shape) for layout in operation.inputs]
    buffers = []
    for array, layout in zip(arrays, operation.inputs):
        memory = np.zeros(layout.nbytes, np.uint8)
        layout.view(memory)[...] = array
        buffers.append(h.buffer(memory, dense(memory.shape, cw.DataType.UINT8)))
    outputs = [h.allocate(layout.nbytes) for layout in operation.outputs]
    operation(*buffers, *outputs)
    return [buffer.read(layout) for buffer, layout in zip(outputs, operation.outputs)]


def assert_same_bits(h, *kernels):
    generic = h.kernels.launch_generic(kernels)
    exact = h.kernels.launch_together(tuple(kernel.specialized() for kernel in kernels))
    assert (generic.launches, generic.workspace_size) == (exact.launches, exact.workspace_size)
    for ours, theirs in zip(results(h, generic), results(h, exact), strict=True):
        assert ours.tobytes() == theirs.tobytes()
    return generic


@pytest.fixture
def h(fake_gpu):
    with cw.Handler("cuda") as handler:
        yield handler


@pytest.mark.parametrize(("name", "sizes"), [("broadcast", (9, 12)), ("columns", (700, 10))])
def test_a_generic_kernel_has_the_exact_bits(h, name, sizes):
    assert_same_bits(h, family(KERNELS[name], 5, 7)(*sizes))


@pytest.mark.long
@pytest.mark.parametrize(("m", "rows"), [(8500, ((0, 2),)), (8501, ())])
def test_a_thread_may_take_several_rows(h, m, rows):
    assert Geometry.of(broadcast(m, 256), MULTIPROCESSORS).unrolled == rows
    assert_same_bits(h, family(broadcast, 5, 7)(m, 256))


@pytest.mark.long
@pytest.mark.parametrize("name", KERNELS)
def test_the_bits_are_the_same_at_all_sizes(h, name):
    sized, random = family(KERNELS[name], 5, 7), np.random.default_rng(list(name.encode()))
    shapes = [(3, 17_000), (3, 4099), (1100, 6), (4200, 6), (2, 2), (33, 132)]
    shapes += [[int(2 ** random.uniform(1, 8)) for _ in "mn"] for _ in range(3)]
    operations = [assert_same_bits(h, sized(*shape)) for shape in shapes]
    assert len({operation.source for operation in operations}) == 1
    if name in ("rows", "columns", "everything"):
        assert {operation.launches for operation in operations} == {1, 2}


@pytest.mark.long
def test_short_rows_of_bytes_are_never_split(h, monkeypatch):
    def brightness(m, n):
        x = dense((m, n), cw.DataType.UINT8)
        builder, loop = loop_over(x, x=x, y=dense((m, 1), F32))
        loop.store("y", (loop.load("x").astype(F32) / 255).reduce("sum", (1,)))
        return builder.kernels()[0]

    monkeypatch.setattr(h.kernels._context, "multiprocessors", 2)
    assert_same_bits(h, family(brightness, 5, 7)(64, 255))


@pytest.mark.long
def test_kernels_share_a_generic_launch(h):
    families = [family(KERNELS[name], 5, 7) for name in ("softmax", "broadcast", "gather")]
    fixed = GenericKernel(broadcast(4, 8)).sized()
    sources = {
        assert_same_bits(h, *(sized(m + k, n) for k, sized in enumerate(families)), fixed).source
        for m, n in [(3, 5), (70, 36), (9, 602)]
    }
    assert len(sources) == 1


@pytest.mark.parametrize("dtype", [I32, I64])
def test_division_by_a_size_is_numpys_and_has_no_divide_instruction(h, dtype):
    limits, random = np.iinfo(dtype.dtype), np.random.default_rng(0)
    sized = family(lambda divisor: division(divisor, dtype), 3)
    x = random.integers(limits.min, limits.max, 1000) >> random.integers(limits.bits, size=1000)
    x[:5] = limits.min, limits.max, -1, 0, limits.max - 1
    for divisor in [1, 2, 3, 7, 641, 1 << 20, limits.max // 2 + 2, limits.max]:
        operation = h.kernels.launch_generic((sized(divisor),))
        np.testing.assert_array_equal(results(h, operation, [x]), np.divmod(x, divisor))
    assert not re.search(rb"\b(div|rem)\.[su]", Nvrtc(999).compile(operation.source))


@pytest.mark.parametrize("name", KERNELS)
def test_all_sizes_have_one_source_which_is_rendered_once(h, name):
    sized, random = family(KERNELS[name], 5, 7), np.random.default_rng(0)
    with (
        mock.patch.object(CudaKernels, "_compile") as compile,
        mock.patch("cudnnwrap.cuda.kernels.render_launches", wraps=render_launches) as render,
    ):
        for _ in range(100):
            h.kernels.launch_generic((sized(*(int(2 ** random.uniform(1, 12)) for _ in "mn")),))
    assert compile.call_count == 1 and render.call_count <= 2


def test_only_large_sizes_get_wide_indices(h):
    sized = family(broadcast, 5, 7)
    with mock.patch.object(CudaKernels, "_compile"):
        small, large = (h.kernels.launch_generic((sized(m, 4096),)) for m in (1 << 15, 1 << 17))
    assert "const int point" in small.source and "const long long point" in large.source


@pytest.mark.long
@pytest.mark.parametrize("name", KERNELS)
def test_generic_code_neither_divides_integers_nor_spills(name):
    need_cuda_wheels()
    source, _ = render_launches([KERNELS[name](*SizeScope([5, 7]).symbols)], MULTIPROCESSORS)
    ptx = Nvrtc(999).compile(source)
    assert not re.search(rb"\b(div|rem)\.[su]", ptx)
    assert name in ("reversed", "gather") or re.search(rb"ld\.global\S*\.v4", ptx)
    assert set(re.findall(r"(\d+) bytes spill stores", Nvrtc(90).resources(source))) == {"0"}


@pytest.mark.parametrize("name", KERNELS)
def test_the_launch_fraction_holds_for_all_sizes(name):
    scope = SizeScope([5, 7])
    kernel = KERNELS[name](*scope.symbols)
    conditions, atoms = set(scope.conditions), len(scope.definitions)
    fraction = launch_fraction(kernel, MULTIPROCESSORS)
    assert type(fraction) in (int, float) and len(scope.definitions) == atoms
    assert all(str(1 << 30) in each for each in set(scope.conditions) - conditions)
    if fraction < 1:
        _, launches = render_launches([kernel, kernel], MULTIPROCESSORS)
        assert len(launches.whole[0].numbers) / 2 + len(kernel.operands) <= fraction * 500
    for sizes in [(3, 40_000), (40_000, 3), (1000, 1000)]:
        assert launch_fraction(KERNELS[name](*sizes), MULTIPROCESSORS) <= fraction


def test_too_many_parameters_give_the_exact_kernel(h):
    def many_constants(n):
        x = dense((n,), I32)
        builder, loop = loop_over(x, x=x, y=x)
        total = loop.load("x")
        for k in range(500):
            total = total ^ scalar.constant(n + k, I32)
        loop.store("y", total)
        return builder.kernels()[0]

    sized = family(many_constants, 5)(6)
    with mock.patch.object(CudaKernels, "_compile") as compile:
        assert h.kernels.launch_generic((sized,)) is h.kernels.loop(sized.specialized())
    assert compile.call_count == 1
