from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import assert_close, sample


@pytest.fixture
def context(h):
    with cw.LinearContext(h) as context:
        yield context
    assert h.memory_stats().in_use == 0 and not h.closed


@pytest.mark.parametrize("shape", [(5,), (4, 5), (2, 3, 5), (0, 5)])
@pytest.mark.parametrize(
    "types",
    [
        "float32 float32 float32",
        "float16 float16 float16",
        "float32 float64 float16",
        "int64 float32 int8",
        "int32 int64 int8",
        "complex64 float32 float32",
    ],
)
def test_numpys_result(context, shape, types):
    x, w, bias = ((3 * sample(s)).astype(t) for s, t in zip((shape, (3, 5), (3,)), types.split()))
    for expected, results in [
        (x @ w.T, [context.linear(x, w), context.linear(x, context.upload(w))]),
        (x @ w.T + bias, [context.linear(x, context.upload(w), context.upload(bias))]),
    ]:
        for result in results:
            assert type(result) is np.ndarray and result.dtype == expected.dtype
            assert_close(result.real, expected.real)


def test_plain_arrays_are_read_anew_and_resident_ones_are_not(context):
    x, w = sample((2, 6))[::-1, ::2], np.asfortranarray(sample((4, 3)))
    resident, before = context.upload(w), context.linear(x, w)
    w *= 2
    assert_close(context.linear(x, w), 2 * x @ sample((4, 3)).T)
    assert_close(context.linear(x, resident), before)


def test_many_threads(context):
    w = context.upload(np.eye(8, dtype=np.float32))
    inputs = [np.full((1 + n % 5, 8), n, np.float32) for n in range(80)]
    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_equal(list(threads.map(lambda x: context.linear(x, w), inputs)), inputs)


def test_its_own_handler_and_mistakes(context):
    x, own = np.ones((2, 3)), cw.LinearContext()
    foreign = own.upload(x)
    own.close()
    own.close()
    assert own.handler.closed and own.handler.device == context.handler.device
    for action, words in [
        (lambda: own.linear(x, x), "closed"),
        (foreign.numpy, "closed"),
        (lambda: context.linear(x, foreign), "another LinearContext"),
        (lambda: context.linear(x, x.T), r"\(2, 3\) does not fit w of shape \(3, 2\)"),
        (lambda: context.linear(x, x, np.ones(3)), r"bias must have shape \(2,\)"),
        (lambda: context.linear(["a"], x), "array of numbers"),
    ]:
        with pytest.raises(cw.Error, match=words):
            action()
