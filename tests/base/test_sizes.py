"""Code on symbolic sizes gives what it gives on numbers, or its template does not fit."""

import operator
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnnwrap as cw
from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.sizes import SizeScope, maximum, minimum
from cudnnwrap.base.templates import Template, Templates

OPERATORS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(min, max, minimum, maximum),
    lambda a, b: a if a == b else abs(b),
    lambda a, b: -a if b else len(range(a % 5)),
    lambda a, b: (a * b + 4 * a) // a,
    lambda a, b: int(a / b < 0.75),
]
EXPRESSIONS = st.recursive(
    st.sampled_from(["x", "y"]) | st.integers(-4, 6),
    lambda inner: st.tuples(st.sampled_from(OPERATORS), inner, inner),
    max_leaves=8,
)
PAIRS = st.tuples(st.integers(-6, 12), st.integers(-6, 12))


def value(expression, x, y):
    if isinstance(expression, tuple):
        function, a, b = expression
        return function(value(a, x, y), value(b, x, y))
    return {"x": x, "y": y}.get(expression, expression)


@settings(max_examples=300)
@given(EXPRESSIONS, st.lists(PAIRS, min_size=4, max_size=8))
def test_templates_agree_with_numbers(expression, pairs):
    templates = Templates()

    def templated(pair):
        return templates.get(pair, lambda symbols: (None, (value(expression, *symbols),)))[1]

    for pair in pairs:
        try:
            expected = value(expression, *pair)
        except ZeroDivisionError:
            with pytest.raises(ZeroDivisionError):
                templated(pair)
        else:
            assert templated(pair) == (expected,)


def test_equal_polynomials_need_no_condition():
    scope = SizeScope([3, 5])
    a, b = scope.symbols
    assert (a + 2) * b - 2 * b == b * a and (4 * a + 3) // 4 == a and (8 * a) % 4 == 0
    assert minimum(a, b) == minimum(a, b) and hash(a + b) == hash(b + a)
    assert not scope.conditions


def test_a_size_that_is_used_as_an_int_fits_only_its_example():
    template = Template([3, 5], lambda sizes: (len(range(sizes[0])), (sizes[1],)))
    assert (template.fixed, template.fill(3, 9), template.fill(4, 9)) == (3, (9,), None)


def test_a_size_cannot_be_tested_once_its_template_is_made():
    escaped = Template([3], lambda sizes: (sizes[0], ())).fixed
    with pytest.raises(cw.StateError, match="after its template was made"):
        bool(escaped > 2)


def test_sizes_are_filled_in_wherever_they_are():
    @dataclass(frozen=True)
    class Holder:
        parts: list
        name: str

    def build(n):
        return Holder([dense((n, 4), cw.DataType.INT32), (n / 3, 7)], "name")

    assert Template([5], lambda sizes: (None, build(*sizes))).fill(8) == build(8)
