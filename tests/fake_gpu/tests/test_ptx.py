"""The fake GPU runs what NVRTC made of a kernel, for each model, and refuses what it cannot."""

import math

import ml_dtypes
import numpy as np
import pytest

from cudnnwrap.cuda.nvrtc import Nvrtc
from tests.fake_gpu import compiler, ptx
from tests.fake_gpu.card import CARDS
from tests.fake_gpu.tests.raw import Failed, Raw
from tests.tools import need_compiler, need_cuda_wheels

EVERY_CARD = [
    name if name == "H100" else pytest.param(name, marks=pytest.mark.long) for name in CARDS
]


@pytest.fixture(autouse=True)
def tools():
    need_compiler()
    need_cuda_wheels()


def run(raw, parameters, body, threads, *arrays, before=""):
    """The arrays after one block has run, compiled with the product's options."""
    source = f'{before}\nextern "C" __global__ void k({parameters}) {{ {body} }}'
    image = Nvrtc(raw.architecture).compile(source)
    function = raw.cuModuleGetFunction(raw.cuModuleLoadData(image), b"k")
    addresses = [raw.upload(array) for array in arrays]
    raw.launch(function, [1], [threads], *addresses)
    return [raw.download(at, array.shape, array.dtype) for at, array in zip(addresses, arrays)]


@pytest.fixture
def raw(request):
    card = CARDS[getattr(request, "param", "H100")]
    raw = Raw(card=card)
    raw.architecture = card.architecture
    with raw.device.installed():
        yield raw
    assert raw.device.violations == []


def test_signed_overflow_gives_what_nvrtc_makes_of_it(raw):
    body = "x[0] = x[0] * 4 / 4; x[1] = int(x[1] * 4u) / 4;"
    (x,) = run(raw, "int* x", body, 1, np.int32([2**31 - 1] * 2))
    assert x.tolist() == [2**31 - 1, -1]


def test_the_options_of_the_compilation_count(raw):
    source = 'extern "C" __global__ void k(float* x) { x[0] = x[0] * x[0] + x[1]; }'
    x = np.float32([1 + 2**-12, -1 - 2**-11])
    address = raw.upload(x)
    raw.launch(raw.load(source)[1], [1], [1], address)
    assert raw.download(address, 1) == 2**-24  # by default, NVRTC fuses the two operations
    assert run(raw, "float* x", "x[0] = x[0] * x[0] + x[1];", 1, x)[0][0] == 0


@pytest.mark.parametrize("raw", EVERY_CARD, indirect=True)
@pytest.mark.parametrize(("type", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_libdevice(raw, type, dtype):
    functions = {
        "sin(v)": math.sin,  # a large argument takes the path with tables and carries
        "tan(v)": math.tan,
        "atan(v)": math.atan,
        "erf(v)": math.erf,
        "tanh(v)": math.tanh,
        "log1p(v)": math.log1p,
        "exp(-v)": lambda v: math.exp(-v),
        "rsqrt(v)": lambda v: v**-0.5,
        "pow(v, T(0.75))": lambda v: v**0.75,
        "fmod(v, T(3))": lambda v: v % 3,
    }
    x = np.array([1e-30, 0.3, 1, 2.5, 17.25, 1e6, 3e10, 1e30], dtype)
    body = "T v = x[threadIdx.x];" + "".join(
        f"y[{8 * row} + threadIdx.x] = {call};" for row, call in enumerate(functions)
    )
    expected = np.array([[f(v) for v in x.tolist()] for f in functions.values()], dtype)
    before = f"typedef {type} T;"
    _, y = run(raw, "const T* x, T* y", body, 8, x, np.zeros_like(expected), before=before)
    np.testing.assert_allclose(y, expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("raw", EVERY_CARD, indirect=True)
@pytest.mark.parametrize(
    ("header", "type", "dtype"),
    [("cuda_fp16.h", "half", np.float16), ("cuda_bf16.h", "nv_bfloat16", ml_dtypes.bfloat16)],
)
def test_half_precision_headers(raw, header, type, dtype):
    body = """
    int i = threadIdx.x;
    T a = x[i], b = x[i + 32];
    y[i] = __hmax(a * b, -a);
    y[i + 32] = a < b ? T(int(a * T(8))) : hsqrt(__habs(b));
    T2 pair = ((const T2*)x)[i];
    ((T2*)y)[i + 32] = pair - __lowhigh2highlow(__shfl_xor_sync(~0u, pair, 1));
    atomicAdd(y + 128, T(i % 3));"""
    before = f"#include <{header}>\ntypedef {type} T; typedef {type}2 T2;"
    x = np.random.default_rng(0).normal(size=64).astype(dtype)
    _, y = run(raw, "const T* x, T* y", body, 32, x, np.zeros(129, dtype), before=before)
    a, b = x.reshape(2, 32)
    expected = [
        np.maximum(a * b, -a),
        np.where(a < b, np.trunc(a * dtype(8)), np.sqrt(abs(b))),
        x - x.reshape(-1, 4)[:, ::-1].ravel(),
        [31],
    ]
    assert y.tolist() == np.concatenate(expected, dtype=np.float64).tolist()


@pytest.mark.parametrize("raw", EVERY_CARD, indirect=True)
def test_cooperative_groups(raw):
    need_cuda_wheels(headers=True)
    body = """
    auto block = cooperative_groups::this_thread_block();
    auto tile = cooperative_groups::tiled_partition<8>(block);
    __shared__ int cells[64];
    int i = block.thread_rank();
    cells[i] = i;
    tile.sync();
    y[0][i] = cells[i ^ 7];
    block.sync();
    y[1][i] = cells[63 - i];
    y[2][i] = tile.shfl(i, 2);
    y[3][i] = tile.shfl_up(i, 3);
    y[4][i] = tile.shfl_down(i, 3);
    y[5][i] = tile.ballot(i % 3 == 0);
    y[6][i] = tile.any(i == 9) + 2 * tile.all(i > 3);
    // One tile shuffles while the others already wait for the whole warp.
    int mine = tile.meta_group_rank() == 1 ? tile.shfl_xor(i, 1) : i;
    y[7][i] = __shfl_xor_sync(~0u, mine, 8);
    y[8][i] = __syncthreads_count(i < 41) + 100 * __syncthreads_and(i) + 200 * __syncthreads_or(i);
    """
    before = "#include <cooperative_groups.h>"
    (y,) = run(raw, "int (*y)[64]", body, 64, np.zeros((9, 64), np.int32), before=before)
    i = np.arange(64)
    tile, rank = divmod(i, 8)
    expected = [
        i ^ 7,
        63 - i,
        8 * tile + 2,
        np.where(rank >= 3, i - 3, i),
        np.where(rank < 5, i + 3, i),
        ((i % 3 == 0) << rank).reshape(8, 8).sum(1)[tile],
        (tile == 1) + 2 * (tile > 0),
        np.where(tile == 1, i ^ 1, i)[i ^ 8],
        np.full(64, 241),
    ]
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("raw", EVERY_CARD, indirect=True)
def test_calls_generic_pointers_and_a_switch(raw):
    before = """
    struct Pair { int first; double second; };
    __constant__ int table[2] = {5, -7};
    __device__ int launches = 40;
    __device__ __noinline__ Pair exchange(int* at, Pair given) {
      __syncthreads();
      Pair old = {*at, given.second * 2};
      *at = given.first;
      return old;
    }"""
    cases = "".join(f"case {n}: y[{4 + n}] = y[{n % 3}] + {n * n}; break;" for n in range(8))
    body = f"""
    __shared__ int cell;
    int own[2] = {{table[y[3]], table[1 - y[3]]}};
    cell = 3;
    y[0] = exchange(&cell, {{4, 0}}).first + 10 * cell;
    y[1] = exchange(own + y[3], {{6, 0}}).first + 10 * own[1];
    y[2] = exchange(&launches, {{1, 0.5}}).first + exchange(y + 3, {{2, 0.5}}).second;
    switch (y[3] + 3) {{ {cases} }}"""
    for _ in range(2):  # each load of the module has its own `launches`
        (y,) = run(raw, "int* y", body, 1, np.int32([0, 0, 0, 1] + [0] * 8), before=before)
        assert y.tolist() == [43, 65, 41, 2, 0, 0, 0, 0, 0, 66, 0, 0]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("__shared__ int a[4], b[4]; a[y[0] + 4] = b[y[1]] = 1; *y = a[y[1]] + b[*y];", "shared"),
        ("extern __shared__ int none[]; none[y[0]] = 1;", "4 bytes of shared memory"),
        ("__shared__ double d[2]; *(int*)((char*)d + y[0] + 1) = 1; *y = d[y[1]];", "misaligned"),
        ("static __device__ int table[4]; y[0] = table[y[0] + 4]++;", "reads out of bounds"),
        ("atomicMax(y + 2, 1);", "writes out of bounds"),
        ("y[0] = int(y[0] + (1u << 31)) / (y[1] - 1);", "overflows in dividing"),
        ("assert(y[0]);", "fails an assertion"),
    ],
)
def test_planted_faults(raw, body, text):
    with pytest.raises(Failed):
        run(raw, "int* y", body, 1, np.zeros(2, np.int32))
    raw.caught(text)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ('asm volatile("nanosleep.u32 5;");', "instruction `nanosleep.u32 5`"),
        ('asm("add.sat.s32 %0, %0, 1;" : "+r"(*y));', "instruction `add.sat.s32"),
        ('asm volatile("bar.sync 1, 32;");', "instruction `bar.sync 1, 32`"),
        ("*y = clock64();", "register `%clock64`"),
        ('printf("text");', "vprintf"),
    ],
)
def test_what_is_not_known_is_named(raw, body, named):
    with pytest.raises(Failed):
        run(raw, "int* y", body, 1, np.zeros(1, np.int32))
    raw.caught(named)


def test_a_library_on_disk_serves_only_the_translator_that_made_it(monkeypatch, tmp_path):
    compiler.runtime()
    translated, translate = [], ptx.translate
    monkeypatch.setattr(ptx, "translate", lambda code: translated.append(code) or translate(code))
    monkeypatch.setattr(compiler, "folder", lambda: tmp_path)
    build, code = compiler.build_kernels.__wrapped__, ".visible .entry k() { ret; }"
    assert build(code)._name == build(code)._name
    assert translated == [code]
    monkeypatch.setattr(compiler, "_translator_digest", lambda: "another")
    build(code)
    assert translated == [code, code]
