"""Channels are padded to 16 bytes for tensor cores. test_epilogues.py checks the values."""

import cudnnwrap as cw
from cudnnwrap.graph.node import ancestry
from cudnnwrap.graph.op_kinds import LibraryCall
from cudnnwrap.graph.ops.convolution import convolution
from cudnnwrap.graph.passes.padding import pad_channels
from tests.graph.graphs import an_input, laid_out

BF16 = cw.DataType.BFLOAT16


def operand_shapes(channels, filters, groups=1, types=frozenset([BF16])):
    x = an_input(2, channels, 5, 5, dtype=BF16)
    w = an_input(filters, channels // groups, 3, 3, dtype=BF16)
    roots = laid_out(convolution(x, w, cw.ConvolutionDescriptor(groups=groups)))
    (y,) = pad_channels(roots, types)
    assert y.descriptor == roots[0].descriptor
    (call,) = [node for node in ancestry([y]) if isinstance(node.op, LibraryCall)]
    return [node.shape[:2] for node in (*call.inputs, call)]


def test_channels_and_filters_are_rounded_up():
    assert operand_shapes(3, 10) == [(2, 8), (16, 8), (2, 16)]


def test_groups_and_other_types_are_left_alone():
    assert operand_shapes(6, 6, groups=2) == [(2, 6), (6, 3), (2, 6)]
    assert operand_shapes(3, 10, types=frozenset()) == [(2, 3), (10, 3), (2, 10)]
