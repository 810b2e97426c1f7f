"""Many threads and many handlers: right results, or an error."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.reference import sample
from tests.reliability.threads import THREADS, together


@pytest.fixture
def shared(make_handler):
    """The default handler, and so that of every thread."""
    cw.set_default_handler(handler := make_handler())
    yield handler
    cw.set_default_handler(None)


def test_eight_threads_train_as_each_would_alone(make_handler):
    def train(number):
        with make_handler(seed=number):
            net = layers.Sequential(layers.Conv2d(1, 4, 3), layers.Dropout(), layers.Flatten())
            trainer = layers.SGD(net.parameters(), lr=0.1)

            @cw.jit
            def step(images, labels):
                cw.cross_entropy(net(images), labels).backward()
                trainer.step()

            for _ in range(5):
                step(sample((2, 1, 3, 3), np.float32, number), np.array([0, 3]))
            return net[0].weight.tolist()

    alone = list(map(train, range(THREADS)))
    assert together(train) == alone and alone[0] != alone[1]


def test_one_jitted_function_serves_eight_handlers(make_handler):
    double = cw.jit(lambda x: x * 2)

    def work(number):
        with make_handler():
            return [double(cw.tensor(number + n)).item() for n in range(5)]

    assert together(work) == [[2 * (number + n) for n in range(5)] for number in range(THREADS)]


def test_threads_make_the_first_tensors_of_one_handler(make_handler):
    for _ in range(20):
        handler = make_handler()
        variables = together(lambda number, handler=handler: cw.Variable(number, handler=handler))
        assert sum(variables).item() == 28


def test_threads_on_one_handler_never_draw_the_same(shared):
    drawn = together(lambda number: [cw.randint(1 << 48).item() for _ in range(40)])
    assert len(np.unique(drawn)) == THREADS * 40


def test_threads_on_one_handler_lose_no_addition(shared):
    count, w = cw.Variable(0), cw.Variable(1.0)

    def add(number):
        nonlocal count
        for _ in range(20):
            count += 1
            (w * 2).backward()

    together(add)
    assert (count.item(), w.grad.item()) == (THREADS * 20, THREADS * 40)


def test_threads_share_a_plan(shared):
    total = cw.jit(lambda x: x.sum())
    sums = together(lambda number: {total(np.full(1 + n % 2, number)).item() for n in range(20)})
    assert sums == [{number, 2 * number} for number in range(THREADS)]


def kernel_of(handler):
    return handler.kernels.elementwise(abs, cw.TensorDescriptor((2,)))


def fed(x):
    p = cw.placeholder(2)
    return cw.evaluate(p * 2, {p: x})


MIXING = {
    "an op": lambda h, w, x: w + x,
    "an assignment": lambda h, w, x: w.assign(x),
    "a gradient": lambda h, w, x: setattr(w, "grad", x),
    "a cotangent": lambda h, w, x: (w * 2).backward(x),
    "a cotangent alone": lambda h, w, x: w.backward(x),
    "jit's arguments": lambda h, w, x: cw.jit(cw.add)(w, x),
    "jit's closure": lambda h, w, x: cw.jit(lambda: x * 2)(),
    "a plan's feed": lambda h, w, x: fed(x),
    "a trainer": lambda h, w, x: layers.SGD([w, cw.Variable(x)], lr=1),
    "a launch": lambda h, w, x: cw.launch(kernel_of(x.handler), w),
    "a buffer": lambda h, w, x: kernel_of(h)(x.handler.allocate(8), h.allocate(8)),
    "a copy": lambda h, w, x: h.allocate(8).copy_from(x.handler.allocate(8)),
    "a stream": lambda h, w, x: h.set_stream(x.handler.create_stream()),
}


@pytest.mark.parametrize("mix", MIXING)
def test_what_is_another_handlers_is_refused(h, make_handler, mix):
    w, x = cw.Variable([1.0, 2.0]), cw.Variable([3.0, 4.0], handler=make_handler()).detach()
    with pytest.raises(cw.ArgumentError, match=r"(two|another|one) handler"):
        MIXING[mix](h, w, x)
    assert (w.tolist(), w.grad) == ([1, 2], None)


def test_a_traced_tensor_cannot_go_to_another_thread(h):
    with pytest.raises(cw.StateError, match="jitted function"):
        cw.jit(lambda x: h.worker.submit(cw.exp, x).result())(cw.ones(2))
