"""How a result is compared with the expected one."""

import numpy as np
import pytest

from layers.selftest.case import TF32, Case
from layers.selftest.comparison import compare


@pytest.mark.parametrize(("handler", "passes"), [({}, False), (TF32, True)])
def test_tf32_passes_only_where_it_was_asked_for(handler, passes):
    def product(t):
        a, b = t.sample((64, 256)), t.sample((256, 64))
        if not t.is_reference:
            a, b = ((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b))
        t.check("c", a @ b)

    assert (not Case("product", product, handler=handler).run("cpu").failures) == passes


@pytest.mark.parametrize(
    ("actual", "expected", "tolerance", "passes"),
    [
        ([1, np.nan, np.inf], [1.001, np.nan, np.inf], 1e-2, True),
        ([1, np.nan], [1.0, 2], 1e-2, False),
        ([1.0, 2], [1, np.nan], 1e-2, False),
        ([1, np.inf], [1, -np.inf], 1e-2, False),
        ([1.5, np.inf], [1, np.inf], 1e-2, False),
        ([1e-9, 0], [0.0, 0], 1e-2, False),
        ([1 + 1j], [1 - 1j], 1e-2, False),
        ([2**62 + 1], [2**62], 0, False),
        ([2**62 + 1], [2**62], 1e-2, False),
        ([1, 1], [1], 1e-2, False),
    ],
)
@pytest.mark.parametrize("by_norm", [False, True])
def test_a_comparison_overlooks_nothing(actual, expected, tolerance, passes, by_norm):
    assert compare("y", np.array(actual), np.array(expected), tolerance, by_norm).passed == passes
