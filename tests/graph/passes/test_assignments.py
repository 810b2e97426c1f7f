"""The steps that write to variables."""

from cudnnwrap.graph.ops.layout import transpose
from tests.graph.graphs import an_input, labels


def test_variables_of_one_shape_share_a_kernel_even_to_swap(cpu):
    a, b = an_input(8), an_input(8)
    assert labels(cpu, [], [(a, b), (b, a)]) == ["kernel [8]: copy, in place"]


def test_large_ones_share_only_if_they_read_the_same_data(cpu):
    a, b, g = (an_input(1 << 15) for _ in range(3))
    assert len(labels(cpu, [], [(a, -a), (b, -b)])) == 2
    assert len(labels(cpu, [], [(a, a - g), (b, b + g)])) == 1


def test_a_variable_that_is_read_at_another_index_is_backed_up(cpu):
    a = an_input(4, 4)
    assert labels(cpu, [], [(a, transpose(a))]) == [
        "kernel [4, 4]: copy",
        "kernel [4, 4]: copy, in place",
    ]
