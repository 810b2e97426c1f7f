"""Hoisted values are those that seldom change, and they are never stale."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from cudnnwrap.graph.node import ChangeRate
from cudnnwrap.graph.ops.matmul import matmul
from cudnnwrap.graph.passes.hoisting import hoist
from cudnnwrap.ir.expr.operand import apply
from tests.graph.graphs import an_input, laid_out, op_names
from tests.reference import sample

BF16 = cw.DataType.BFLOAT16


@pytest.mark.parametrize(
    ("changes", "product", "hoisted"),
    [
        (ChangeRate.NEVER, False, ["exp"]),
        (ChangeRate.SELDOM, True, ["exp"]),
        (ChangeRate.SELDOM, False, []),  # the kernel that reads it computes it for free
        (ChangeRate.EVERY_CALL, True, []),
    ],
)
def test_what_is_hoisted(changes, product, hoisted):
    x, w = an_input(4, 4), apply("exp", an_input(4, 4, changes=changes))
    results, _, values = hoist(laid_out(matmul(x, w) if product else x * w), [])
    assert op_names(values.values()) == hoisted and ("exp" in op_names(results)) != bool(hoisted)


def test_of_a_written_weight_only_a_copy_is_hoisted_and_it_is_written_too():
    x, w = an_input(4, 4, dtype=BF16), an_input(4, 4, changes=ChangeRate.SELDOM)
    y, new = laid_out(matmul(x, w.astype(BF16)) + matmul(x, (-w).astype(BF16)), w * 2)
    _, assignments, values = hoist([y], [(w, new)])
    assert op_names(values.values()) == ["cast"]
    assert [target for target, _ in assignments] == [w, *values]


def test_hoisted_values_follow_writes_through_dlpack(cpu):
    w = cw.Variable(np.ones((4, 4), np.float32), requires_grad=False)
    f, x = cw.jit(lambda x: x @ (w * 2)), cw.ones((1, 4))
    assert f(x).numpy()[0, 0] == 8
    shared = np.from_dlpack(w)
    for value in (2, 3):
        shared[...] = value
        assert f(x).numpy()[0, 0] == 8 * value


def test_bfloat16_copies_are_written_by_the_update_and_follow_other_writes(h):
    def losses(wrap):
        net = layers.Linear(8, 8)
        net.load_state_dict({"weight": sample((8, 8), np.float32), "bias": np.zeros(8, np.float32)})
        trainer, x = layers.SGD(net.parameters(), lr=0.1), cw.tensor(sample((4, 8), np.float32, 1))

        @wrap
        def step(x):
            with cw.autocast(BF16):
                loss = (net(x).astype(np.float32) ** 2).mean()
            loss.backward()
            trainer.step()
            return loss

        found = [step(x).item() for _ in range(3)]
        net.weight *= 3
        return found + [step(x).item() for _ in range(2)], step

    (ours, step), (plain, _) = losses(cw.jit), losses(lambda f: f)
    assert ours == pytest.approx(plain, rel=0.02) and ours[3] > 5 * ours[2]
    assert "kernel [8, 8]: copy" not in str(step.plan)
