"""cuRAND makes normal values in pairs, yet any count must work."""

import numpy as np

import cudnnwrap as cw
from tests.both_ways import both_ways


@both_ways
def test_a_tensor_of_three(h, run):
    values = run(cw.normal)(3).numpy()
    assert values.shape == (3,) and np.isfinite(values).all()


def test_a_buffer_of_three(h):
    three = cw.TensorDescriptor((3,))
    values = h.buffer([np.nan] * 3, three)
    h.curand.normal(three)(values)
    assert np.isfinite(values.read(three)).all()
