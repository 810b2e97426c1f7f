"""A mistake in a call of a function of tensors raises an error that names it."""

import numpy as np
import pytest

import cudnnwrap as cw


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda x: x + cw.ones(4), r"add: shapes \(2, 3\) and \(4,\)"),
        (lambda x: x @ x, r"matmul of shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: x.reshape(4, -1), r"\(2, 3\) cannot become"),
        (lambda x: x.sum(axis=2), "axis 2 is out of range"),
        (lambda x: x[2], "index 2 is out of range"),
        (lambda x: x["a"], "integers, slices"),
        (lambda x: x[[0, 2]], "index 2 is out of range for an axis of 2"),
        (lambda x: x[:, cw.tensor([-4])], "index -4 is out of range for an axis of 3"),
        (lambda x: x[[0, 1], [0, 1, 2]], "do not broadcast"),
        (lambda x: x[np.ones(3, bool)], "mask of 3"),
        (lambda x: x[x], "integer indices"),
        (lambda x: cw.embedding([-1], x), "index -1 is out of range"),
        (lambda x: cw.concatenate([x, x.T]), "differ off axis 0"),
        (lambda x: cw.stack([x, x.T]), "one shape"),
        (lambda x: cw.tensor([x, x]), "cw.stack"),
        (lambda x: x * [[x[0, 0]] * 3], "cw.stack"),
        (lambda x: x.sum(0, np.float64), "keepdims is True or False"),
        (lambda x: cw.take(x, [True] * 6), "integer indices"),
        (lambda x: cw.softmax(x * 1j), "softmax is not defined for complex64"),
        (lambda x: cw.layer_norm(x * 1j, 3), "not defined for complex64"),
        (lambda x: cw.max_pool1d(x * 1j, 2), "not defined for complex64"),
        (lambda x: cw.cross_entropy(x * 1j, [0, 1]), "not defined for complex64"),
        (lambda x: cw.split(x, 2, axis=1), "2 equal parts"),
        (lambda x: cw.pad(x, 1, "mirror"), "reflect"),
        (lambda x: x.squeeze(0), "not one element"),
        (lambda x: (x * 1j).max(), "no order"),
        (lambda x: x * 1j < 0, "not defined for complex64"),
        (lambda x: cw.exp(x, x), "takes 1 operand"),
        (lambda x: cw.conv1d(x, x[None], stride=2, padding="same"), "at stride 1"),
        (lambda x: cw.conv1d(x, x[None], stride=0), "stride 0 must be at least 1"),
        (lambda x: cw.conv1d(x, x[None], padding=-1), "padding -1 must be at least 0"),
        (lambda x: cw.conv1d(x, x[None], padding=(1, 1)), "does not fit 1 spatial"),
        (lambda x: cw.conv1d(x, x[None], padding="full"), "padding is sizes"),
        (lambda x: cw.conv_transpose1d(x, x[:, None], output_padding=1), "below the stride"),
        (lambda x: cw.conv_transpose1d(x, x[None]), "in_channels"),
        (lambda x: cw.layer_norm(x, 2), "does not end in"),
        (lambda x: cw.group_norm(x, 2), "2 groups"),
        (lambda x: cw.interpolate(x[None], 4, mode="bilinear"), "does not fit"),
        (lambda x: cw.l1_loss(x, x[0]), "broadcasting"),
        (lambda x: x.item(), "not one number"),
        (lambda x: x & x, "not defined for float32"),
        (lambda x: x.astype("uint8") + 300, "300 does not fit uint8"),
        (lambda x: cw.linear(x, x, cw.ones(3)), r"bias must have shape \(2,\)"),
        (lambda x: cw.conv2d(x, x), r"\(N, C, H, W\)"),
        (lambda x: cw.max_pool2d(x[None], 3), "exceeds the input"),
        (lambda x: cw.batch_norm(x, cw.ones(2), cw.ones(3)), r"running_mean has shape \(2,\)"),
        (lambda x: cw.cross_entropy(x, cw.ones(2)), "integer labels"),
        (lambda x: cw.cross_entropy(x, [0, 1, 2]), "take N labels"),
        (lambda x: cw.dropout(x, 1.5), "p must be from 0 to 1"),
        (lambda x: cw.tensor(["a"]), "data type"),
        (lambda x: cw.tensor([[1], [1, 2]]), "cannot become a tensor"),
    ],
)
def test_mistakes_are_named(cpu, action, words):
    with pytest.raises(cw.Error, match=words):
        action(cw.ones((2, 3)))
