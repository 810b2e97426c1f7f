import copy
import pickle

import pytest

import cudnnwrap as cw


def test_descriptors_are_values():
    x = cw.TensorDescriptor([8, 3, 4, 5], cw.DataType.FLOAT16, cw.TensorFormat.NHWC)
    assert (x.shape, x.strides, x.nbytes, x.format) == (
        (8, 3, 4, 5),
        (60, 1, 15, 3),
        960,
        cw.TensorFormat.NHWC,
    )
    assert len({x, copy.copy(x), pickle.loads(pickle.dumps(x)), cw.TensorDescriptor(x.shape)}) == 2
    assert cw.volume(x.shape) == x.size == 480
    with pytest.raises(AttributeError):
        x.shape = (1,)
