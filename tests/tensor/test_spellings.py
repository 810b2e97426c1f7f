"""Functions as methods, `axis` for `dim`, and the errors for PyTorch's spellings."""

import re

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from cudnnwrap.tensor.functions.as_methods import MethodList
from cudnnwrap.tensor.spellings import ATTRIBUTES
from tests.both_ways import both_ways, with_gradient
from tests.reference import assert_close


def test_each_method_is_the_public_function_of_its_name():
    for name in (name for name in vars(MethodList) if not name.startswith("_")):
        method = getattr(cw.Tensor, name)
        assert getattr(cw, name) in (method, getattr(method, "__wrapped__", None)), name


@both_ways
def test_methods_chain_and_differentiate(cpu, run):
    y, gradient = with_gradient(run, lambda x: x.abs().clip(max=2).exp(), [-1, 3])
    assert_close(y, np.exp([1, 2], dtype=np.float32))
    assert_close(gradient, np.float32([-np.e, 0]))


def test_a_function_that_uses_methods_is_traced_once(cpu):
    f = cw.jit(lambda x: x.exp().softmax(axis=0).argmax(axis=0) + x.flatten().size)
    for _ in range(4):  # a function whose Python ran each time would warn
        assert f(cw.tensor([1.0, 2.0])).item() == 3


@pytest.mark.parametrize(
    "function",
    [np.argmax, np.argsort, np.cumprod, np.cumsum, np.round, lambda x: np.clip(x, 0, 2)],
)
def test_numpys_functions_that_try_a_method_still_give_arrays(cpu, function):
    x = np.float32([3, 1.5, 2])
    result = function(cw.tensor(x))
    assert type(result) is type(function(x)) and np.array_equal(result, function(x))


def test_network_functions_and_layers_take_axis(cpu):
    x = cw.arange(6.0).reshape(2, 3)
    for function, layer in ((cw.softmax, layers.Softmax), (cw.log_softmax, layers.LogSoftmax)):
        wanted = function(x, dim=0).tolist()
        assert function(x, axis=0).tolist() == layer(axis=0)(x).tolist() == wanted
        assert function(x).tolist() != wanted
    assert layers.Concat(layers.Identity(), layers.Identity(), axis=0)(x).shape == (4, 3)


MISTAKES = {
    "x.shape[0] for x.size(0)": lambda x: x.size(0),
    "x.shape for": lambda x: x.size(),
    "x.reshape(*shape)": lambda x: x.view(2, -1),
    "x.reshape(len(x), -1)": lambda x: x.flatten(1),
    "layers.Flatten": lambda x: x.flatten(start_dim=1),
    "x.swapaxes(-1, -2)": lambda x: x.transpose(-1, -2),
    "no dim or keepdim; write axis=1, keepdims=True": lambda x: x.sum(dim=1, keepdim=True),
    "mean takes no dim; write axis=(0, 1)": lambda x: cw.mean(x, dim=(0, 1)),
    "stack takes no dim; write axis=1": lambda x: cw.stack([x], dim=1),
    "argmin takes no dim; write axis=0": lambda x: cw.argmin(x, dim=0),
    "argmax takes no dim; write axis=-1": lambda x: x.argmax(dim=-1),
    "write ddof=1": lambda x: x.var(unbiased=True),
    "cumprod takes no dim; write axis=0": lambda x: cw.cumprod(x, dim=0),
    "norm takes no dim; write axis=1": lambda x: cw.linalg.norm(x, dim=1),
    "cw.maximum(x, y)": lambda x: cw.max(x, x),
    "axis must be an integer; got False": lambda x: x.var(False),
    "add argmax": lambda x: x.max(1).values,
    "such as (4, 6)": lambda x: cw.zeros(4, 6),
    "pair for each axis": lambda x: cw.pad(x, (0, 1, 0, 1)),
    "x.expand_dims": lambda x: x.unsqueeze(0),
    "x.astype('float32')": lambda x: x.float(),
}


@both_ways
def test_pytorchs_spellings_raise_with_ours(cpu, run):
    for remedy, mistake in MISTAKES.items():
        with pytest.raises(cw.Error, match=re.escape(remedy)):
            run(mistake)(cw.ones((2, 3, 4)))


@pytest.mark.parametrize(
    ("remedy", "index"),
    [("weight by the mask", lambda x, n: x[x > 0]), ("cw.arange", lambda x, n: x[n : n + 2])],
)
def test_an_index_that_jit_cannot_read_is_named(cpu, remedy, index):
    with pytest.raises(cw.StateError, match=remedy):
        cw.jit(index)(cw.ones(5), cw.tensor(1))


@both_ways
def test_full_takes_a_tensor(cpu, run):
    assert run(lambda t: cw.full((3,), t, "float32"))(cw.tensor(7)).tolist() == [7.0] * 3
    assert run(cw.full_like)(cw.ones(2), cw.tensor(7)).tolist() == [7.0] * 2


def test_refused_names_are_no_attributes(cpu):
    x, w = cw.ones(2), cw.Variable([1.0])
    assert not any(hasattr(x, name) or name in dir(x) for name in ATTRIBUTES)
    assert w.grad is None and "grad" in dir(w)


def test_size_is_a_plain_int(cpu):
    x = cw.ones((2, 3))
    assert type(x.size) is int and x.size.bit_length() == 3 and np.size(x) == 6


def test_the_packages_answer_pytorchs_names():
    for package, name, remedy in (cw, "randn", "cw.normal"), (layers, "Module", "layers.Layer"):
        assert not hasattr(package, name) and not hasattr(package, "nothing_like_it")
        with pytest.raises(AttributeError, match=remedy):
            getattr(package, name)
