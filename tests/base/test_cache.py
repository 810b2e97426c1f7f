"""The bounded cache in memory."""

import cudnnwrap as cw
from cudnnwrap.base.cache import Cache
from tests.reliability.threads import together


def test_threads_share_a_cache():
    cache, layouts = Cache(limit=8), [cw.TensorDescriptor((n,)) for n in range(1, 14)]

    def look_up(number):
        keys = layouts[number:] * 300
        return all(cache.get(key.like(key.shape), lambda key=key: key) == key for key in keys)

    assert all(together(look_up)) and len(cache.values()) <= 8
