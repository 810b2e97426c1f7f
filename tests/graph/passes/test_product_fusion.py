"""Epilogues of any form and packed weights, on the CPU. Neither may change a bit."""

import numpy as np
import pytest

import cudnnwrap as cw
from tests.cpu.llvm.compare import needs_llvm
from tests.cpu.llvm.operations import compiled_sources
from tests.reference import sample

pytestmark = needs_llvm
BFLOAT16 = cw.DataType.BFLOAT16


def dense_block(x, w, b):
    return cw.gelu(cw.linear(x, w, b))


def residual_block(x, w, b):
    return cw.relu(cw.conv2d(x, w, b, padding=w.shape[2] // 2, groups=len(w) // w.shape[1]) + x)


def upsampling(x, w, b):
    return cw.silu(cw.conv_transpose2d(x, w, b, stride=2))


def grouped_block(x, w, b):
    return cw.clip(cw.conv2d(x, w, b, stride=2, groups=3), 0, 6)


CASES = {
    "dense": (dense_block, (3, 37, 131), (75, 131), True),
    "one row": (dense_block, (1, 700), (900, 700), False),
    "one column": (dense_block, (900, 700), (1, 700), False),
    "three columns": (dense_block, (900, 300), (3, 300), False),
    "split depth": (dense_block, (50, 4501), (70, 4501), True),
    "blocks of depth": (dense_block, (500, 2500), (510, 2500), True),
    "1x1": (residual_block, (2, 70, 15, 13), (70, 70, 1, 1), True),
    "Winograd": (residual_block, (2, 64, 45, 46), (64, 64, 3, 3), True),
    "depthwise": (residual_block, (2, 70, 33, 31), (70, 1, 3, 3), False),
    "grouped": (grouped_block, (2, 30, 41, 40), (60, 10, 3, 3), True),
    "transposed": (upsampling, (2, 40, 20, 21), (40, 40, 3, 3), False),
}


def outcome(function, x, w, dtype, fuses):
    """The results before and after the weights change, and the labels of the plan's steps."""
    with cw.Handler("cpu") as h:
        if not fuses:
            h.cudnn.fused_products = None
        weight = cw.Variable(cw.tensor(w).astype(dtype))
        bias = cw.Variable(cw.tensor(sample(w.shape[:1], np.float32, 2)).astype(dtype))
        x = cw.tensor(x).astype(dtype)
        if x.ndim == 4:
            x = cw.moveaxis(cw.tensor(np.moveaxis(x.numpy(), 1, -1).copy()), -1, 1)
        f = cw.jit(lambda x: function(x, weight, bias))
        with cw.no_grad():
            before = f(x).numpy()
            weight.assign(weight * -0.5)
            return before, f(x).numpy(), [step.label for step in f.plan.program.graph.steps]


def check(name, dtype, x=None):
    function, x_shape, w_shape, is_packed = CASES[name]
    x = sample(x_shape, np.float32) if x is None else x
    w = sample(w_shape, np.float32, 1) / 8
    *wanted, _ = outcome(function, x, w, dtype, fuses=False)
    *found, labels = outcome(function, x, w, dtype, fuses=True)
    for ours, unfused in zip(found, wanted):
        np.testing.assert_array_equal(ours.astype(float), unfused.astype(float))
    assert not np.array_equal(*found)
    (label,) = labels
    assert ": add" in label and label.endswith("packed") == is_packed


def test_a_dense_layer_is_one_step():
    check("dense", cw.DataType.FLOAT32)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [cw.DataType.FLOAT32, BFLOAT16])
@pytest.mark.parametrize("name", CASES)
def test_each_product_has_the_bits_of_its_unfused_form(name, dtype):
    check(name, dtype)


@pytest.mark.long
def test_winograd_on_packed_filters_keeps_a_nan_in_its_windows():
    x = sample(CASES["Winograd"][1], np.float32)
    x[1, 3, 20, 20] = np.nan
    check("Winograd", cw.DataType.FLOAT32, x)


@pytest.mark.long
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "has_nan"),
    [
        pytest.param((2, 5, 13, 8), (1, 5, 3, 3), False, id="one filter"),
        pytest.param((2, 32, 30, 31), (48, 32, 3, 3), False, id="Winograd"),
        pytest.param((2, 32, 30, 31), (48, 32, 3, 3), True, id="Winograd gives up"),
    ],
)
def test_a_filter_gradient_gets_its_epilogue_once(cpu, x_shape, w_shape, has_nan):
    x, w = sample(x_shape, np.float32), cw.Variable(sample(w_shape, np.float32, 1))
    scale = sample((w_shape[1], 1, 1), np.float32, 2)
    if has_nan:
        x[1, 3, 5, 5] = np.nan

    def decayed(x, scale):
        y, pull_back = cw.vjp(lambda w: cw.conv2d(x, w, padding=1), w)
        return pull_back(cw.ones_like(y))[0] * scale + w

    f = cw.jit(decayed)
    wanted = decayed(cw.tensor(x), cw.tensor(scale)).numpy()
    np.testing.assert_allclose(f(x, scale).numpy(), wanted, rtol=1e-4, atol=1e-3)
    assert f.plan.steps[-1] == "convolution_backward_filter: multiply add"


@pytest.mark.long
def test_few_rows_have_the_same_bits_in_a_plan_for_symbolic_sizes(cpu):
    w = cw.Variable(sample((600, 600), np.float32))
    generic = cw.jit(lambda x: x @ w)
    for rows in (9, 10, 11, 12, 13, 2, 3):
        x = sample((rows, 600), np.float32, 1)
        np.testing.assert_array_equal(generic(x).numpy(), cw.jit(lambda x: x @ w)(x).numpy())


def labels_of(function, *shapes):
    f = cw.jit(function)
    f(*(sample(shape, np.float32) for shape in shapes))
    return [step.label for step in f.plan.program.graph.steps]


def test_what_must_stay_outside(cpu):
    def both(a, b):
        return (y := a @ b), cw.relu(y)

    weight = cw.Variable(sample((8, 8), np.float32))

    def update(a, b):
        weight.assign(weight * 0.9 + a @ b)

    functions = [both, update, lambda a, b: (a @ b) + a.T, lambda a, b: cw.relu(a @ b).sum()]
    for function in functions:
        assert labels_of(function, (8, 8), (8, 8))[0] == "matmul"


@pytest.mark.long
def test_a_plain_call_has_its_bias_inside_and_new_sizes_compile_nothing(cpu, monkeypatch):
    w, b = (cw.tensor(sample(shape, np.float32)) for shape in [(96, 128), (96,)])
    sources = compiled_sources(monkeypatch)
    for rows in (90, 95, 100, 101, 102, 230, 517):
        x = sample((rows, 128), np.float32)
        found = cw.linear(cw.tensor(x), w, b).numpy()
        np.testing.assert_allclose(found, x @ w.numpy().T + b.numpy(), atol=1e-4)
    assert len(sources) <= 1  # the product


@pytest.mark.long
def test_packed_copies_of_weights_have_a_limit(cpu, monkeypatch):
    monkeypatch.setattr("cudnnwrap.graph.passes.packing._MOST_EXTRA_BYTES", 100_000)
    first, second = (cw.Variable(sample((128, 128), np.float32, seed)) for seed in (1, 2))
    assert labels_of(lambda x: x @ first @ second, (64, 128)) == ["matmul, packed", "matmul"]
    with cw.autocast(BFLOAT16):  # these take the place of the bfloat16 copies
        labels = labels_of(lambda x: x @ first @ second @ second.T, (64, 128))
    assert labels.count("matmul, packed") == 3
