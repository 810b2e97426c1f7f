"""A job whose rank 1 fails in the second epoch: `python -m tests.ranks.failing HOW CHECKPOINT`."""

import os
import signal
import sys

import cudnnwrap as cw
import layers
from tests.ranks.training import network, pictures

how, path = sys.argv[1:]
world, advance, epochs = cw.distributed.init(), layers.training.progress.Progress.advance, []


def failing(*arguments):
    if world.rank == 1 and epochs:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise {"raise": ValueError, "exit": SystemExit}[how]("this rank gives up")
    advance(*arguments)


layers.training.progress.Progress.advance = failing
with cw.Handler("cpu"):
    net = network(0)
    trainer = layers.DataParallel(layers.SGD(net.parameters()), world)
    layers.fit(net, trainer, pictures(8), 10**9, 4, checkpoint=path, callbacks=[epochs.append])
