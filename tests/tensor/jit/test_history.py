"""Among many shapes, one is observed only once it has come often."""

import numpy as np
import pytest

import cudnnwrap as cw

pytestmark = pytest.mark.usefixtures("cpu")


def after_many_shapes(function):
    jitted = cw.jit(function)
    for n in range(2, 12):
        jitted(np.ones(n, np.float32))
    return jitted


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
