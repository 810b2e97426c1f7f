"""A long row's maximum and sum of exponentials come from one pass, on a GPU."""

from dataclasses import replace

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph.composed import loss, softmax, statistics
from cudnnwrap.graph.passes.expand import expand
from cudnnwrap.graph.passes.online_softmax import sum_online
from tests.graph.graphs import an_input, laid_out, op_names
from tests.reference import sample

LONG = (1 << 14) + 3
FUNCTIONS = {
    "softmax": lambda x: softmax.softmax(x, dim=1),
    "log_softmax": lambda x: softmax.log_softmax(x, dim=1),
    "logsumexp": lambda x: statistics.logsumexp(x, axes=(1,), keepdims=False),
    "cross_entropy": lambda x: loss.cross_entropy(
        x,
        an_input(x.shape[0], dtype=cw.DataType.INT64),
        ignore_index=-100,
        reduction="none",
        label_smoothing=0.0,
    ),
}


def reductions(name, x, cheap_functions=True):
    info = replace(cw.current_handler().info, cheap_functions=cheap_functions)
    names = op_names(sum_online(laid_out(*expand([FUNCTIONS[name](x)])), info))
    return sorted(x for x in names if x in ("max", "sum", "exp_rest"))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_sum_waits_for_the_maximum_of_a_long_row(name):
    assert reductions(name, an_input(4, LONG)) == ["exp_rest", "max"]
    assert reductions(name, an_input(4, LONG), cheap_functions=False) == ["max", "sum"]


def test_rows_that_stay_in_the_cache_keep_two_passes():
    assert reductions("softmax", an_input(4, 1000)) == ["max", "sum"]
    assert "sum" in reductions("softmax", an_input(512, 50257, dtype=cw.DataType.BFLOAT16))
    assert "exp_rest" in reductions("softmax", an_input(512, 50257))


def awkward_rows(length, dtype):
    x = sample((10, length), dtype) * 3
    x[1] = 7.0
    x[2] = np.finfo(dtype).min
    x[3, : length // 2] = -np.inf
    x[4] = np.linspace(-200, 200, length)
    x[5, [5, length - 1]] = 60.0
    x[6, 9] = 45.0
    x[7] = -np.inf
    x[8, 100] = np.inf
    x[9, 200] = np.nan
    return x


@pytest.mark.long_on_fake_gpu
@pytest.mark.parametrize(("length", "dtype"), [(LONG, np.float32), (70000, np.float64)])
def test_ties_infinities_and_a_dominant_class(h, length, dtype):
    x, labels = awkward_rows(length, dtype), np.array([0, 1, 2, 3, 4, 5, 9, 7, 8, 9])
    with np.errstate(all="ignore"):
        top = x.max(1, keepdims=True).astype(np.float64)
        powers = np.exp(x - top)
        total = powers.sum(1, keepdims=True)
        gradient = powers / total - (np.arange(length) == labels[:, None])
        gradient[6, 9] = -np.delete(powers[6], 9).sum()
        losses = (np.log(total) - (x - top))[np.arange(10), labels]
    logsumexp = [*(np.log(total) + top)[:7, 0], -np.inf, np.inf, np.nan]

    def everything(x):
        def each(x):
            return cw.cross_entropy(x, labels, reduction="none")

        return cw.softmax(x, 1), cw.logsumexp(x, 1), each(x), cw.grad(lambda v: each(v).sum())(x)

    with h:
        found = cw.jit(everything)(x)
        for y, expected in zip(found, (powers / total, logsumexp, losses, gradient)):
            np.testing.assert_allclose(
                y.numpy(), expected, rtol=5e-5, atol=1e-7 * (y.ndim == 1) + 1e-37
            )
