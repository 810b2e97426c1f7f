"""The tape drops large inputs that a derivative does not read, and no result shows it."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.tensor import call, dropped


@pytest.fixture
def drops_all(monkeypatch):
    for module in (call, dropped):
        monkeypatch.setattr(module, "LEAST_BYTES", 0)


@pytest.fixture
def repeats(monkeypatch):
    """The entries whose calls were repeated."""
    entries, repeat = [], call._repeat
    monkeypatch.setattr(call, "_repeat", lambda entry: entries.append(entry) or repeat(entry))
    return entries


def block(x, w):
    y = cw.relu(cw.tanh(x @ w) * 3 + x)
    return cw.exp(cw.softmax(y.reshape(3, -1) - 1, -1) + y.T.reshape(3, -1)).sum()


def operands():
    rng = np.random.default_rng(0)
    return [cw.Variable(rng.standard_normal((6, 6), np.float32)) for _ in range(2)]


def test_a_residual_block_keeps_only_what_its_derivative_reads(cpu, repeats):
    w, size = cw.Variable(np.ones(1, np.float32)), dropped.LEAST_BYTES
    x = cw.ones(size // 4)
    before = cpu.memory_stats().in_use
    for _ in range(10):
        x = cw.relu(x * w + x)
    assert (cpu.memory_stats().in_use - before) // size == 10  # of 30 results
    x.mean().backward()
    assert w.grad.item() == 10 * 2**9 and not repeats


def test_gradients_are_those_of_a_transform_and_repeat_nothing(h, drops_all, repeats):
    x, w = operands()
    loss = block(x, w)
    assert any(map(dropped.is_dropped, loss._grad_edge[0].inputs))
    loss.backward()
    for variable, expected in zip((x, w), cw.grad(block, argnums=(0, 1))(x, w)):
        np.testing.assert_allclose(variable.grad.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)
    assert not repeats


def test_a_second_derivative_computes_dropped_inputs_again(cpu, drops_all, repeats):
    x, w = operands()
    expected = cw.grad(lambda w: (cw.grad(block)(x, w) ** 2).sum())(w).numpy()
    (first,) = cw.gradients(block(x, w), [x])
    (first**2).sum().backward()
    np.testing.assert_allclose(w.grad.numpy(), expected, rtol=1e-4, atol=1e-5)
    assert repeats


def test_a_jitted_backward_and_a_plan_can_use_such_a_history(cpu, drops_all):
    x, w = operands()
    expected, loss = cw.grad(block, argnums=1)(x, w).numpy(), block(x, w)
    cw.jit(lambda: (loss * 2).backward())()
    np.testing.assert_allclose(w.grad.numpy(), 2 * expected, rtol=1e-5, atol=1e-6)
    plan = cw.compile(block(x, w))
    w.assign(w / 2)
    assert plan().item() == pytest.approx(block(x, w).item())


def test_a_long_chain_is_computed_again_from_the_values_of_its_time(cpu, drops_all):
    w = cw.Variable([1.0])
    x = w * 1
    for _ in range(1500):
        x = x + w
    last = (x + w)._grad_edge[0].inputs[0]
    w.assign([5.0])
    assert dropped.is_dropped(last) and last.item() == 1501


def second_derivative(loss, x, w):
    (first,) = cw.gradients(loss, [x])
    return cw.gradients((first**2).sum(), [w])[0]


def test_a_captured_history_follows_each_replay(cpu, drops_all):
    x, w = operands()
    with cpu.capture() as graph:
        loss = block(x, w)
    for _ in range(2):
        x.assign(x * -0.5)
        graph.replay()
        found, expected = (second_derivative(y, x, w).numpy() for y in (loss, block(x, w)))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_an_input_that_a_capture_asked_for_has_its_value_before_any_replay(h, drops_all):
    w = cw.Variable([3.0, 5.0])
    product = (w * 7 + 1)._grad_edge[0].inputs[0]
    assert dropped.is_dropped(product)
    with h.capture() as graph:
        doubled = product * 2
    assert product.tolist() == [21, 35]
    graph.replay()
    assert doubled.tolist() == [42, 70]
