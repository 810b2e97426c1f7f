"""What is claimed of indices from their ranges holds at every position."""

import itertools
import operator

import numpy as np

import cudnnwrap as cw
from cudnnwrap.cuda.codegen.indices import known_values
from cudnnwrap.ir.expr import scalar
from cudnnwrap.ir.expr.operand import apply
from cudnnwrap.ir.kernel import Kernel, Store

SHAPE = 7, 6
ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "minimum": min, "maximum": max}
SCALING = {"multiply": operator.mul, "_quotient": operator.floordiv}
COMPARISONS = {"less": operator.lt, "less_equal": operator.le, "equal": operator.eq}


def random_kernel(random):
    pool = [scalar.axis(n, extent) for n, extent in enumerate(SHAPE)]
    pool += [scalar.constant(int(n), cw.DataType.INT32) for n in random.integers(-2, 9, 2)]
    for name in random.choice([*ARITHMETIC, *SCALING], 10):
        a, b = (pool[n] for n in random.integers(len(pool), size=2))
        pool.append(apply(str(name), a, int(random.integers(1, 4)) if name in SCALING else b))
    pairs = random.integers(len(pool), size=(4, 2))
    pool += [apply(name, pool[a], pool[b]) for name in COMPARISONS for a, b in pairs]
    return Kernel(SHAPE, (), 0, tuple(Store(scalar.Access(0, (0, 0)), x) for x in pool))


def evaluated(kernel, position):
    values, rows = {}, ARITHMETIC | SCALING | COMPARISONS
    for x in kernel.expressions:
        if x.op == "apply":
            values[x] = rows[x.detail.name](*(values[arg] for arg in x.args))
        else:
            values[x] = position[x.detail] if x.op == "axis" else x.detail
    return values


def test_known_values_are_right():
    random, claims = np.random.default_rng(0), 0
    for _ in range(100):
        kernel, divisor = random_kernel(random), int(random.integers(1, 4))
        remainder = int(random.integers(divisor))
        known = known_values(kernel, {0: (divisor, remainder)})
        claims += len(known)
        for position in itertools.product(range(remainder, SHAPE[0], divisor), range(SHAPE[1])):
            values = evaluated(kernel, position)
            for x, value in known.items():
                assert values[x] == (values[value] if isinstance(value, scalar.Expr) else value)
    assert claims > 500
