"""One rank of a job that runs checks: `python -m tests.ranks.job DEVICE [CHECK ...]`."""

import contextlib
import gc
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import cudnnwrap as cw
from tests.ranks import collectives, training

CHECKS = {
    name.removeprefix("check_"): check
    for module in (collectives, training)
    for name, check in vars(module).items()
    if name.startswith("check_")
}


@contextlib.contextmanager
def installed_fake_gpu(index):
    from tests.fake_gpu import FakeGPU  # noqa: PLC0415  (slow, and most jobs need none)

    os.environ["CUDA_VISIBLE_DEVICES"] = str(index)  # as Slurm gives each rank one GPU
    with FakeGPU().installed() as device:
        try:
            yield device
        finally:
            assert not device.violations, device.violations
    gc.collect()
    assert not device.live(), device.live()


def run_checks(world, device, names):
    with tempfile.TemporaryDirectory() as own, cw.Handler(device, seed=1) as handler:
        folder = Path(world.all_gather_objects(own)[0])
        for name in names:
            started = time.perf_counter()
            CHECKS[name](world, folder)
            world.barrier()
            if not world.rank:
                print(f"passed {name} in {time.perf_counter() - started:.1f} s", flush=True)
        if not world.rank:
            print(f"{world.size} rank(s) on {handler.info.name}, {handler.communicator.library}")


def main(device, *names):
    warnings.simplefilter("error")
    world = cw.distributed.init()
    with installed_fake_gpu(world.rank) if device == "fake_gpu" else contextlib.nullcontext():
        run_checks(world, "cpu" if device == "cpu" else "cuda", names or CHECKS)


if __name__ == "__main__":
    main(*sys.argv[1:])
