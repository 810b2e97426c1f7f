"""Operations of level 1 with several outputs on tensors, and their derivatives."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph.step import CallStep
from tests.both_ways import both_ways
from tests.reference import assert_close, sample

ARRAY = sample((4, 3), np.float32)


def sine_and_cosine(v):
    return cw.sin(v), cw.cos(v)


def sincos_kernel(x):
    layout = cw.TensorDescriptor(x.shape, x.dtype)
    return cw.launch(x.handler.kernels.elementwise(sine_and_cosine, layout), x)


sincos = cw.custom_op(sincos_kernel, lambda g, y, x: g[0] * y[1] - g[1] * y[0])
SOURCE = """extern "C" __global__ void sincos_of(const float* x, float* s, float* c) {
  s[threadIdx.x] = sinf(x[threadIdx.x]);
  c[threadIdx.x] = cosf(x[threadIdx.x]);
}"""


@both_ways
@pytest.mark.parametrize(
    ("combine", "first", "second"),
    [
        (lambda s, c: s * c, lambda x: np.cos(2 * x), lambda x: -2 * np.sin(2 * x)),
        (lambda s, c: s, np.cos, lambda x: -np.sin(x)),
        (lambda s, c: c, lambda x: -np.sin(x), lambda x: -np.cos(x)),
    ],
    ids=["both", "first", "second"],
)
def test_a_kernel_with_two_outputs_has_derivatives(h, run, combine, first, second):
    def f(x):
        return combine(*sincos(x)).sum()

    def all_orders(x):
        pushed = cw.jvp(f, (x,), (cw.ones_like(x),))[1]
        return f(x), cw.grad(f)(x), cw.grad(lambda x: cw.grad(f)(x).sum())(x), pushed

    found = run(all_orders)(cw.tensor(ARRAY.T).T)
    value = combine(np.sin(ARRAY), np.cos(ARRAY)).sum()
    for actual, expected in zip(found, [value, first(ARRAY), second(ARRAY), first(ARRAY).sum()]):
        np.testing.assert_allclose(actual.numpy(), expected, atol=1e-5)


def test_it_is_one_step_that_writes_both_outputs(h):
    step = cw.jit(cw.value_and_grad(lambda x: sincos(x)[0].sum()))
    step(ARRAY)
    (call,) = [x for x in step.plan.program.steps if isinstance(x, CallStep)]
    assert (len(call.reads), len(call.writes)) == (1, 2)


@both_ways
def test_cuda_c_with_two_outputs(h, run):
    if not h.info.cuda_c:
        pytest.skip("CUDA C needs a GPU")
    kernel = h.kernels.raw(SOURCE, "sincos_of", [cw.TensorDescriptor((4, 3))] * 3)
    operation = kernel.prepare(grid=1, block=12, outputs=2)
    op = cw.custom_op(lambda x: cw.launch(operation, x), lambda g, y, x: g[0] * y[1] - g[1] * y[0])
    x = cw.Variable(ARRAY)

    def step():
        sine, cosine = op(x)
        (sine + 2 * cosine).sum().backward()
        return cosine

    assert_close(run(step)().numpy(), np.cos(ARRAY))
    assert_close(x.grad.numpy(), np.cos(ARRAY) - 2 * np.sin(ARRAY))


@both_ways
def test_without_custom_op_there_is_no_derivative(cpu, run):
    with pytest.raises(cw.StateError, match=r"no derivative; give it one with cw\.custom_op"):
        run(cw.grad(lambda x: sincos_kernel(x)[1].sum()))(cw.tensor(ARRAY))


def test_outputs_of_a_weight_are_hoisted_and_follow_it(h):
    w = cw.Variable(ARRAY, requires_grad=False)
    f = cw.jit(lambda x: x * sincos_kernel(w)[1])
    for weight in (ARRAY, 2 * ARRAY):
        w.assign(weight)
        assert_close(f(ARRAY).numpy(), ARRAY * np.cos(weight))
    assert len(f.plan.steps) == 1


def test_placeholders_go_through_both_outputs(cpu):
    p = cw.placeholder((4, 3))
    sine, cosine = sincos(p)
    found = cw.evaluate([cosine, *cw.gradients((sine * cosine).sum(), [p])], {p: ARRAY})
    assert_close(found[0].numpy(), np.cos(ARRAY))
    assert_close(found[1].numpy(), np.cos(2 * ARRAY))


@both_ways
def test_an_integer_output_can_serve_the_derivative(cpu, run):
    def forward(x):
        return x.max(), x.argmax()

    largest = cw.custom_op(forward, lambda g, y, x: (cw.arange(3) == y[1]) * g[0])
    assert run(cw.grad(lambda x: largest(x)[0]))(cw.tensor([1.0, 5.0, 5.0])).tolist() == [0, 1, 0]


@both_ways
def test_a_saved_result_serves_the_first_derivative_and_refuses_the_second(cpu, run):
    def forward(x):
        return cw.softplus(x), cw.sigmoid(x)

    softplus, zero = cw.custom_op(forward, lambda g, y, x: g * y[1], saved=1), cw.tensor(0.0)
    assert run(cw.grad(softplus))(zero).item() == 0.5
    assert run(lambda x: cw.jvp(softplus, (x,), (2.0,))[1])(zero).item() == 1
    with pytest.raises(cw.StateError, match="through a saved result"):
        run(cw.grad(cw.grad(softplus)))(zero)


def test_an_operation_that_updates_an_output_is_refused(h):
    vector, ones = cw.TensorDescriptor((3,)), cw.ones(3)
    norm = h.cudnn.batch_norm_forward(cw.BatchNormDescriptor(), cw.TensorDescriptor((4, 3)))
    for operation, inputs in [
        (norm, [ARRAY, ones, ones]),
        (h.kernels.update(cw.TrainMode.SGD, vector), [ones, 0.1]),
        (h.kernels.decay(vector, l2=0.1), [ones]),
    ]:
        with pytest.raises(cw.ArgumentError, match="only compute dense outputs from its inputs"):
            cw.launch(operation, *inputs)


def test_a_compiled_plan_notices_a_variable_that_the_function_closes_over(cpu):
    k, p = cw.Variable([1.0], requires_grad=False), cw.placeholder(1)
    plan = cw.compile(cw.custom_op(lambda a: a * k, lambda g, y, a: g * k)(cw.ones(1)) + p)
    k.assign([5.0])
    with pytest.raises(cw.StateError, match="has changed"):
        plan({p: [0]})


def test_a_kernel_is_not_mistaken_for_the_op_of_its_name(h):
    if not h.info.cuda_c:
        pytest.skip("CUDA C needs a GPU")
    source = 'extern "C" __global__ void add(const float* a, float* y) { *y = *a + 1; }'
    add = h.kernels.raw(source, "add", [cw.TensorDescriptor((1, 1))] * 2).prepare(grid=1, block=1)
    assert cw.jit(lambda z: cw.launch(add, z @ z))(cw.tensor([[3.0]])).item() == 10
