"""However Python holds a value, and whenever it changes, a jitted call gives the plain result."""

import dataclasses
import itertools
import logging
import os
import random
import sys
import warnings

import pytest

import cudnnwrap as cw
from tests.tensor.jit.guards.state_holders import NEVER_REPLAYED, PRELUDE, REPLAYED

pytestmark = pytest.mark.usefixtures("cpu")

HOLDERS = REPLAYED | NEVER_REPLAYED
READERS = [
    "def read(x): return x * ({})",
    "read = lambda x: sum([x * ({}) for _ in range(1)])",
    "def read(x):\n def inner():\n  yield {}\n return x * max(inner(), key=lambda _: 0)",
    "class Reader(layers.Layer):\n def forward(self, x):\n  return x * (\n   {}\n  )\n"
    "read = layers.Sequential(Reader())",
    "read = functools.partial(lambda y, *, f: y * f(), f=lambda: {})",
    "read = cw.grad(lambda x: (x * x * ({}) / 2).sum())",
]
_numbers = itertools.count()


class Holder:
    """One way of holding a number, set up in a module of its own."""

    def __init__(self, name, reader):
        setup, expression, self._change = HOLDERS[name]
        self.scope = {"__name__": f"holder_{next(_numbers)}"}
        exec(_prelude, self.scope)
        exec(compile(f"{setup}\n{reader.format(expression)}", name, "exec"), self.scope)
        self.read = self.scope["read"]

    def change(self, value):
        self.scope["v"] = value
        exec(self._change, self.scope)

    def side_effects(self):
        """What the holders that have effects leave behind."""
        return len(self.scope["l"]), getattr(self.scope["o"], "k", 0), self.scope["a"].tolist()


_prelude = compile(PRELUDE, "prelude", "exec")


@pytest.fixture(autouse=True)
def tidy():
    yield
    for mapping in (os.environ, sys.modules):
        for name in [name for name in mapping if name.startswith("holder_")]:
            del mapping[name]


def compare(names, readers, changes, calls):
    """`changes` has, for some calls, a holder's position and its new value."""
    plain, ours = ([Holder(*pair) for pair in zip(names, readers)] for _ in range(2))
    reads = [holder.read for holder in ours]
    jitted, x = cw.jit(lambda x: [read(x) for read in reads]), cw.ones(2)
    results = []
    for call in range(calls):
        if call in changes:
            position, value = changes[call]
            plain[position].change(value)
            ours[position].change(value)
        results.append([holder.read(x).tolist() for holder in plain])
        assert [y.tolist() for y in jitted(x)] == results[-1], (names, readers, changes, call)
        assert [holder.side_effects() for holder in ours] == [
            holder.side_effects() for holder in plain
        ]
    return results


@pytest.mark.parametrize("name", REPLAYED)
def test_python_is_skipped_until_the_value_changes(name, python_runs):
    results = compare([name], READERS[:1], {3: (0, 2), 6: (0, 5)}, calls=9)
    assert python_runs.count(python_runs[-1]) <= 3
    assert len({str(each) for each in results}) > 1


@pytest.mark.parametrize("name", NEVER_REPLAYED)
def test_python_runs_at_every_call_with_one_warning(name, python_runs):
    with pytest.warns(UserWarning, match=r"at every call, since .*(\w|\)):\d+") as caught:
        compare([name], READERS[:1], {3: (0, 2), 6: (0, 5)}, calls=9)
    assert len(caught) == 1 and len(python_runs) == 9


def mix(seed):
    rng = random.Random(seed)
    names = rng.sample(sorted(REPLAYED), 3)
    if rng.random() < 0.3:
        names += rng.sample(sorted(NEVER_REPLAYED), 1)
    changes = {n: (rng.randrange(len(names)), rng.randint(1, 9)) for n in rng.sample(range(40), 8)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jit ")
        compare(names, rng.choices(READERS, k=len(names)), changes, calls=40)


@pytest.mark.parametrize("seed", range(8))
def test_a_mix_of_holders_and_changes(seed):
    mix(seed)


@pytest.mark.long
def test_many_mixes():
    for seed in range(8, 200):
        mix(seed)


@pytest.mark.parametrize("name", ["__neg__", "sum"])
def test_a_method_of_tensors_that_is_patched_later(name, monkeypatch):
    x, jitted = cw.ones(2), cw.jit(lambda x: (-x).sum())
    assert jitted(x).item() == jitted(x).item() == -2
    with monkeypatch.context() as patch:
        patch.setattr(cw.Tensor, name, lambda x: x.max() * 7)
        assert jitted(x).item() == (-x).sum().item() != -2


def test_undo_that_is_enabled_later():
    with cw.Handler("cpu") as handler:
        w = cw.Variable(1.0)
        jitted = cw.jit(lambda: len(cw.undo.values([w])))
        assert jitted() == jitted() == 0
        cw.undo.enable(handler)
        assert jitted() == 1


def test_a_dataclass_of_tensors_keeps_attributes_that_are_not_fields():
    @dataclasses.dataclass
    class Batch:
        x: cw.Tensor
        scale = 1

    batch, jitted = Batch(cw.ones(())), cw.jit(lambda batch: batch.x * batch.scale)
    for batch.scale in (2, 2, 3):
        assert jitted(batch).item() == batch.scale


@pytest.mark.filterwarnings("ignore:jit runs the Python")
def test_logging_that_is_enabled_later(caplog):
    log, x = logging.getLogger("enabled later"), cw.ones(2)
    jitted = cw.jit(lambda x: log.debug("step") or x + 1)
    for level in ("ERROR", "ERROR", "ERROR", "DEBUG"):
        with caplog.at_level(level, log.name):
            jitted(x), jitted(x)
    assert caplog.messages == ["step"] * 2


def test_a_closed_over_loss_whose_history_is_freed_later():
    w = cw.Variable(3.0)
    loss = w * w
    slope = cw.jit(lambda: cw.gradients(loss, [w])[0])
    assert slope().item() == slope().item() == 6
    loss.backward()
    w.take_grad()
    with pytest.raises(cw.StateError, match="history was freed"):
        slope()
