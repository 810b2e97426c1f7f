"""Layouts are chosen by the pass, and copies made only where an op needs one."""

import pytest

import cudnnwrap as cw
from cudnnwrap.base.descriptors import channels_last, dense
from cudnnwrap.graph.derivatives import pull_back
from cudnnwrap.graph.ops.convolution import convolution
from cudnnwrap.graph.ops.layout import laid_out_like, reshape, transpose
from cudnnwrap.graph.ops.matmul import matmul
from cudnnwrap.graph.ops.slicing import slice_axis
from cudnnwrap.graph.passes.expand import expand
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.ir.expr.operand import apply
from tests.graph.graphs import an_input, op_names

F32 = cw.DataType.FLOAT32


LAST = channels_last(4)


def test_a_new_node_has_no_layout_and_makes_no_copy():
    y = convolution(an_input(2, 3, 5, 5), an_input(4, 3, 1, 1), cw.ConvolutionDescriptor())
    assert not y.has_layout and op_names([y]) == ["convolution_forward"]


@pytest.mark.parametrize(("order", "copies"), [(None, ["copy"]), (LAST, [])])
def test_a_convolution_is_channels_last_and_so_is_what_follows(order, copies):
    x, w = an_input(2, 3, 5, 5, order=order), an_input(4, 3, 2, 2, order=LAST)
    (y,) = assign_layouts([-convolution(x, w, cw.ConvolutionDescriptor())])
    assert op_names([y]) == [*copies, "convolution_forward", "negative"]
    assert y.descriptor == dense((2, 4, 4, 4), F32, LAST)


@pytest.mark.parametrize(("shape", "is_view"), [((2, 3, 20), True), ((2, 60), False)])
def test_a_reshape_is_a_view_where_strides_allow(shape, is_view):
    x = an_input(2, 3, 4, 5, order=LAST)
    (y,) = assign_layouts([reshape(x, shape)])
    assert (y.base is x) == is_view


def test_a_view_knows_its_memory():
    x = an_input(4, 6)
    (y,) = assign_layouts([transpose(slice_axis(x, 1, slice(1, None, 2)))])
    assert (y.base, y.offset, y.descriptor.strides, y.descriptor.alignment) == (x, 4, (2, 6), 4)


def test_a_product_copies_only_what_blas_cannot_read():
    a, b = transpose(an_input(4, 4)), slice_axis(an_input(4, 8), 1, slice(None, None, 2))
    (y,) = assign_layouts([matmul(a, b)])
    assert [x.op.name for x in y.inputs] == ["transpose", "copy"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_gradient_of_a_product_has_its_weights_layout_without_a_copy(order):
    x, w, g = an_input(5, 3), an_input(3, 4, order=order), an_input(5, 4)
    roots = assign_layouts(expand(pull_back(lambda w: [matmul(x, w)], [w], [g], [True])))
    assert roots[0].descriptor == w.descriptor and op_names(roots) == ["matmul"]


def test_the_model_of_a_layout_is_not_computed():
    x, model = an_input(2, 3, 4, 5), apply("exp", an_input(2, 3, 4, 5, order=LAST))
    (y,) = assign_layouts([laid_out_like(x, model)])
    assert y.descriptor.order == LAST and op_names([y]) == ["copy"]
