"""The cache of resolved keys."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.tensor.basic_keys import resolve_basic_key
from cudnnwrap.tensor.indexing import resolve_key


@pytest.mark.parametrize("key", [1, (), np.s_[::-1, -1], np.s_[..., None, 1:], np.s_[1:9:2]])
@pytest.mark.parametrize("shape", [(3, 4), (5, 2)])
def test_a_cached_key_is_the_resolved_one(key, shape):
    assert resolve_basic_key(key, shape) == resolve_key(key, shape)[0]


@pytest.mark.parametrize("key", [1.0, True, slice(1.0, None)])
def test_a_key_that_only_equals_a_cached_one_is_still_refused(cpu, key):
    x = cw.arange(3)
    assert (x[1].item(), x[1:].tolist()) == (1, [1, 2])
    with pytest.raises(cw.ArgumentTypeError, match="an index is made of integers"):
        x[key]


def test_a_tuple_within_a_key_is_no_slice(cpu):
    x = cw.arange(4)
    assert x[1:3:1].tolist() == [1, 2]
    assert x[(1, 3, 1),].tolist() == [1, 3, 1]
