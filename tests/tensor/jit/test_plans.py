"""A function's plans share their memory, and stay within a budget."""

import gc
import threading
import weakref

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from cudnnwrap.graph import shared_buffers
from cudnnwrap.tensor.jit import plans
from tests.reference import sample


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(plans, "MEMORY_BUDGET", 1 << 20)
    monkeypatch.setattr(plans, "_ALWAYS_KEPT", 2)


@pytest.mark.parametrize("small_bytes", [0, 1 << 30])
def test_growing_shapes_share_their_buffers(h, monkeypatch, small_bytes):
    monkeypatch.setattr(shared_buffers, "_SMALL_BYTES", small_bytes)
    w = cw.Variable(np.eye(16, dtype=np.float32), requires_grad=False)
    jitted, before = cw.jit(lambda x: (x + 1) @ w * 2), h.memory_stats().in_use
    lengths, seen = [*range(32, 512, 32)], set()
    for n in lengths * 3:
        x = sample((n, 16), np.float32, n)
        np.testing.assert_allclose(jitted(x).numpy(), 2 * (x + 1), atol=1e-5)
        seen.add(jitted.plan)
    largest = max(plan.peak_memory for plan in seen)
    assert len(seen) == len(lengths)
    assert h.memory_stats().in_use - before < (4 if small_bytes else 1.5) * largest


def test_threads_with_different_shapes_take_turns(cpu):
    jitted, wrong = cw.jit(lambda x: (x + 1)[::-1] * 2), []

    def work(x):
        n = len(x)
        wrong.extend(n for _ in range(50) if set(jitted(x).tolist()) != {2 * n + 2})

    inputs = [cw.tensor(np.full(n, n, np.float32)) for n in (3, 50, 700)]
    threads = [threading.Thread(target=work, args=[x]) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and jitted.plan


def test_a_capture_survives_the_growth_of_the_shared_buffers(h, monkeypatch):
    monkeypatch.setattr(shared_buffers, "_SMALL_BYTES", 0)
    total = cw.Variable(0.0, requires_grad=False)
    add, x = cw.jit(lambda x: total.assign(total + x.sum())), cw.tensor([1.0, 2.0])
    add(x)
    with h.capture() as graph:
        add(x)
    add(np.ones(1000, np.float32))
    graph.replay()
    add(x)
    assert total.item() == 1009


def test_copies_of_weights_are_shared_and_every_plan_keeps_them_current(h):
    def results(wrap):
        cw.seed(0)
        net = layers.Linear(64, 64)
        trainer = layers.SGD(net.parameters(), lr=0.5)

        @wrap
        def step(x, trains):
            with cw.autocast():
                loss = (net(x).astype("float32") ** 2).mean()
            if trains:
                loss.backward()
                trainer.step()
            return loss

        found, copies = [], set()
        for call, n in enumerate([2, 3, 4, 5, 6, 2, 6, 5, 3, 6]):
            found.append(step(cw.tensor(sample((n, 64), np.float32, n)), call % 3 != 2).item())
            if call == 5:
                net.weight *= 3
            if wrap is cw.jit:
                buffers = step.plan._hoisted.buffers.values()
                copies |= {x.address for x in buffers if x.nbytes == 64 * 64 * 2}
        return found, copies

    (ours, copies), (plain, _) = results(cw.jit), results(lambda f: f)
    assert ours == pytest.approx(plain, rel=0.01) and len(copies) == 1


def test_a_constant_array_is_stored_once(cpu):
    table = sample((1 << 16,), np.float32)
    jitted = cw.jit(lambda at: cw.tensor(table.copy())[at])
    for n in range(1, 12):
        assert jitted(np.arange(n)).tolist() == table[:n].tolist()
    assert cpu.memory_stats().in_use < 2 * table.nbytes


def test_large_constants_are_evicted_least_recently_used_first(cpu, small_budget):
    jitted = cw.jit(lambda x: x @ np.full((len(x), 1 << 10), 2, np.float32))
    often = np.ones(20, np.float32)
    jitted(often)
    kept = jitted.plan
    for n in range(21, 60):
        assert jitted(np.ones(n, np.float32)).numpy()[0] == 2 * n
        assert jitted(often).numpy()[0] == 40 and jitted.plan is kept
    assert cpu.memory_stats().in_use < 2 << 20  # all would be 6 MB


def test_small_plans_count_too_and_come_back(cpu, small_budget):
    jitted, alive = cw.jit(lambda x: x + 1), weakref.WeakSet()
    for n in [*range(1, 120), 1, 2, 50]:
        assert jitted(np.ones(n, np.float32)).tolist() == [2] * n
        alive.add(jitted.plan)
    gc.collect()
    assert 16 < len(alive) < 100


def test_models_that_were_passed_in_are_let_go(cpu, small_budget):
    jitted, x, alive = cw.jit(lambda net, x: net(x)), cw.ones((1, 256)), weakref.WeakSet()
    with pytest.warns(UserWarning, match="the argument net keeps changing"):
        for _ in range(14):
            alive.add(net := layers.Linear(256, 256))
            jitted(net, x)
    gc.collect()
    assert len(alive) <= 6 and cpu.memory_stats().in_use < 2 << 20
