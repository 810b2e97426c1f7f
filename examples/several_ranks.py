"""Data-parallel training in a loop of your own: mpiexec -n 3 python examples/several_ranks.py"""

import numpy as np

import cudnnwrap as cw
import layers

world = cw.distributed.init()
rng = np.random.default_rng(0)  # all ranks make the same batches, and each takes its share
net = layers.Linear(4, 1)
trainer = layers.DataParallel(layers.SGD(net.parameters(), lr=0.2), world)


@cw.jit
def step(x, y):
    if len(x):
        cw.mse_loss(net(x), y).backward()
    trainer.step(weight=len(x))


for _ in range(40):
    x = rng.standard_normal((10, 4), np.float32)
    y = x @ np.float32([[1], [2], [3], [4]])
    own = world.share(len(x))
    step(x[own], y[own])

if world.rank == 0:
    print(f"{world.size} rank(s) found", net.weight.numpy().round(2))
