"""A job whose rank 1 stops answering: `python -m tests.ranks.silent WHERE`.

WHERE is "init", "collective", "exit", or a native function that it never gets past.
"""

import math
import os
import sys
import time

import numpy as np

import cudnnwrap as cw

where = sys.argv[1]


def hang(*arguments):
    time.sleep(600)


def on_the_cpu(world):
    if world.rank:
        hang()
    cw.distributed.init(timeout=0.5)
    errors = []
    for _ in range(2 if where == "collective" else 0):
        try:
            world.all_reduce(np.ones(2, np.float32))
        except cw.distributed.RankTimeoutError as error:
            errors.append(error)
    if len(errors) == 2:
        print("raised twice", flush=True)


def on_the_fake_gpu(world):
    from tests.ranks.job import installed_fake_gpu  # noqa: PLC0415  (slow, and the CPU needs none)

    def before_call(name):
        if name == where:
            hang() if world.rank else cw.distributed.init(timeout=2)

    with installed_fake_gpu(world.rank) as device, cw.Handler("cuda"):
        device._ledger.before_call = before_call
        total = cw.jit(world.all_reduce)
        for _ in range(3):
            total(np.ones(2, np.float32)).numpy()


if where == "init":
    is_silent = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
    hang() if is_silent else cw.distributed.init(timeout=2)
elif where in ("collective", "exit"):
    world = cw.distributed.init(timeout=math.inf)
    with cw.Handler("cpu"):
        on_the_cpu(world)
else:
    on_the_fake_gpu(cw.distributed.init())
