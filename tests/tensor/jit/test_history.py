"""An observer resumes for new shapes. Where none can, a shape must first have come often."""

import numpy as np
import pytest

import cudnnwrap as cw

pytestmark = pytest.mark.usefixtures("cpu")


def after_many_shapes(function):
    """Jitted, where no observer can resume and new shapes are put off."""
    state = {"length": 0}

    def changing(x):
        return function(x) if state["length"] >= 0 else None

    jitted = cw.jit(changing)
    for n in range(2, 12):
        jitted(ones(n))
        state["length"] = n
    return jitted


def ones(n):
    return np.ones(n, np.float32)


def test_each_shape_is_replayed_from_its_second_call(python_runs):
    config = {"scale": 2}
    jitted = cw.jit(lambda x, extra: x * config["scale"] + extra)
    for scale in (2, 3):
        config["scale"] = scale
        python_runs.clear()
        for n in [*range(2, 30)] * 2:
            assert jitted(ones(n), n).tolist() == [scale + n] * n
        assert len(python_runs) == 28
    (cache,) = jitted._caches.values()
    assert len({id(trace.guards) for pairs in cache.traces.values() for trace, _ in pairs}) == 2


def test_what_only_a_later_shape_reaches_is_guarded():
    class Holder:
        short, long = 2, 3

    holder, table = Holder(), {"factor": 5}

    def for_long(x):
        return x * table["factor"]

    def function(x):
        if len(x) > 9:
            x = for_long(x)
        return x * getattr(holder, "long" if len(x) > 5 else "short")

    jitted = cw.jit(function)
    for change in (
        lambda: None,
        lambda: table.update(factor=7),
        lambda: setattr(Holder, "long", 11),
        lambda: setattr(holder, "short", 13),
    ):
        change()
        for n in (12, 2, 3, 7, 8, 11, 12) if holder.short == 13 else (2, 3, 7, 8, 11, 12):
            assert jitted(ones(n)).tolist() == function(cw.ones(n)).tolist()


@pytest.mark.parametrize("what", ["attribute", "default", "method"])
def test_what_appears_between_two_shapes_is_guarded(what):
    class Scaler:
        def __call__(self, x):
            return x

        def twice(self, x):
            return x * 2

        def thrice(self, x):
            return x * 3

    def scaled(x, factor):
        return x * factor

    inner, scaler = cw.jit(lambda x: x), Scaler()
    use, change = {
        "attribute": (lambda x: x * inner.factor, lambda n: setattr(inner, "factor", n)),
        "default": (scaled, lambda n: setattr(scaled, "__defaults__", (n,))),
        "method": (
            scaler,
            lambda n: setattr(Scaler, "__call__", Scaler.twice if n == 2 else Scaler.thrice),
        ),
    }[what]
    jitted = cw.jit(lambda x: use(x) if len(x) > 3 else inner(x))
    jitted(ones(2))
    for factor in (2, 3):
        change(factor)
        assert jitted(ones(4)).tolist() == [factor] * 4


def test_an_observer_does_not_grow_with_the_shapes_for_which_it_resumes():
    jitted, sizes = cw.jit(lambda batch: batch["x"] + 1), set()
    for n in range(2, 8):
        jitted({"x": ones(n)})
        (cache,) = jitted._caches.values()
        sizes |= {len(x._observer._inspected) for pairs in cache.traces.values() for x, _ in pairs}
    assert len(sizes) == 1


def test_an_effect_that_only_a_later_shape_has_is_not_skipped():
    seen = []

    def function(x):
        if len(x) == 7:
            seen.append(7)
        return x + 1

    jitted = cw.jit(function)
    with pytest.warns(UserWarning, match="it changes seen"):
        for n in (2, 3, 7, 4, 7, 7, 5, 5):
            assert jitted(ones(n)).tolist() == [2] * n
    assert seen == [7, 7, 7]


def test_an_array_that_changes_is_read_again_until_python_computes_with_it(python_runs):
    array = np.ones(1, np.float32)

    def function(x):
        if len(x) > 20:
            return x * float(array.max())
        return x * array

    jitted = cw.jit(function)
    for value, n in enumerate([*range(2, 20), *range(2, 20), 21, 21, 22, 22, 21]):
        array[0] = value
        assert jitted(ones(n)).tolist() == [value] * n
    assert len(python_runs) == 18 + 5


def test_a_closed_over_tensor_is_not_taken_for_the_argument_of_a_resumed_call():
    tensors = {n: cw.full((n,), 5.0) for n in (2, 3, 4)}
    jitted = cw.jit(lambda x: x - tensors[len(x)])
    for n, tensor in tensors.items():
        assert jitted(tensor).tolist() == [0] * n
        assert jitted(cw.ones(n)).tolist() == [-4] * n


def test_an_observer_does_not_resume_after_its_call_has_raised():
    config = {"scale": 2}
    jitted = cw.jit(lambda x: x.reshape(2, -1) * config["scale"])
    jitted(ones(2))
    with pytest.raises(cw.ShapeError):
        jitted(ones(3))
    for scale in (2, 3):
        config["scale"] = scale
        assert jitted(ones(4)).tolist() == [[scale] * 2] * 2


def test_a_shape_that_comes_often_is_replayed_in_the_end(python_runs):
    config = {"scale": 2}
    jitted = after_many_shapes(lambda x: x * config["scale"])
    python_runs.clear()
    plans = set()
    for _ in range(60):
        assert jitted(np.ones(40, np.float32)).numpy()[0] == 2 and jitted.plan.cause is None
        plans.add(jitted.plan)
    assert len(python_runs) == 51 and len(plans) == 1
    config["scale"] = 3
    assert [jitted(np.ones(n, np.float32)).numpy()[0] for n in (40, 11, 2, 41)] == [3] * 4


def test_a_call_that_leaves_the_expected_ops_gets_its_own_plan():
    config = {}

    def function(x):
        y = x + 1
        z = y[1:] if config.get("cuts") else y
        return (z * 2 if config.get("goes on") else z) if config.get("last", True) else x

    jitted, x = after_many_shapes(function), cw.arange(30.0)
    for change in ({}, {"goes on": True}, {}, {"cuts": True}, {"cuts": True, "last": False}, {}):
        config = change
        assert jitted(x).tolist() == function(x).tolist()


def test_an_unobserved_call_can_tell_its_arguments_by_identity():
    special, other = cw.arange(30.0), cw.arange(30.0)

    def function(x):
        is_special = False
        if len(x) == 30:  # so that no observed call has come here
            is_special = x is special and id(x) == id(special)
        return x.detach() * (2 if is_special else 1)

    jitted = after_many_shapes(function)
    assert [jitted(x).numpy()[1] for x in (other, special, other, special)] == [1, 2, 1, 2]
    assert jitted(other + 1).numpy()[1] == 2


def test_an_argument_with_a_history_is_still_refused():
    w = cw.Variable(1.0)
    jitted = after_many_shapes(lambda x: (x * w).sum().backward())
    with pytest.raises(cw.StateError, match="history outside"):
        jitted(cw.ones(30) * w)


def test_a_formula_that_a_loop_makes_sees_the_value_of_its_own_turn():
    w = cw.Variable(0.0)

    @cw.jit
    def function(x):
        for step in (1, 10):
            cw.update(lambda w: w + step, [w])  # noqa: B023
        return x + w

    for calls, n in enumerate((2, 3, 4, 5, 3, 5), 1):
        assert function(ones(n)).tolist() == [1 + 11 * calls] * n
