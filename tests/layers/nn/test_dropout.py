"""The dropout layer."""

import pytest

import cudnnwrap as cw
import layers

pytestmark = pytest.mark.usefixtures("cpu")


def test_dropout_takes_inplace_and_leaves_its_input_alone():
    x = cw.Variable([1.0])
    assert (layers.Dropout(1.0, inplace=True)(x).item(), x.item()) == (0, 1)
