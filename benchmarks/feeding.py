"""The host's work in feeding a GPU and, on a real one, `fit` beside the bare step.

The host's work is measured with the driver's calls stubbed, so it needs no GPU: without one, the
fake GPU of the tests makes the plans. "Serial" is the CPU time of the thread that trains, with the
step's own call and its share of the epoch's start and end. The first epoch is left out.
"""

import argparse
import ctypes
import importlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from PIL import Image

import cudnnwrap as cw
import layers
from benchmarks.workloads import WORKLOADS
from cudnnwrap.cuda.bindings import driver
from layers.training.epochs import EpochRunner

_CNN_TARGET, _PICTURES_TARGET, _FIT_TARGET = 50e-6, 5e-3, 1.1
_LAUNCHES = "cuLaunchKernel", "cuGraphLaunch"
_STUBBED = (
    *("cuCtxSetCurrent", "cuMemcpy", "cuMemset", "cuStreamSynchronize", "cuStreamWaitEvent"),
    *("cuEventRecord", "cuEventSynchronize"),
)
"""How the names begin of the calls that only enqueue or wait. Others make or destroy something."""


class StubbedDriver:
    """The driver's module. It never launches, and while `is_stubbed` it does not copy or wait."""

    def __init__(self, module: Any) -> None:
        self._module, self.is_stubbed = module, False
        self.calls = 0

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._module, name)
        if not name.startswith("cu"):
            return real
        is_launch, may_be_stubbed = name in _LAUNCHES, name.startswith(_STUBBED)
        is_download = name.startswith("cuMemcpyDtoH")

        def call(*arguments: Any) -> Any:
            self.calls += 1
            if not (is_launch or (may_be_stubbed and self.is_stubbed)):
                return real(*arguments)
            if is_download:  # zeros pass for a loss, for weights and for a clear fault flag
                ctypes.memset(arguments[0], 0, arguments[2])
            return (0,)

        return call


class Cost(NamedTuple):
    """For one step. The times are in seconds."""

    serial: float
    other_threads: float
    elapsed: float
    driver_calls: float


@contextmanager
def _around_epochs(measured: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Run each epoch's steps through `measured`."""
    train = EpochRunner.train
    with mock.patch.object(EpochRunner, "train", lambda *args: measured(lambda: train(*args))):
        yield


def host_cost(net: Callable[[], Any], data: Any, batch: int, epochs: int, stays: bool) -> Cost:
    """The medians over all epochs but the first."""
    stub, steps, costs = StubbedDriver(driver.import_driver()), data.batch_count(batch), []

    def clocks() -> Any:
        own = time.thread_time()
        return np.array([own, time.process_time() - own, time.perf_counter(), stub.calls])

    def measured(epoch: Callable[[], float]) -> float:
        start, loss = clocks(), epoch()
        costs.append((clocks() - start) / steps)
        stub.is_stubbed = len(costs) <= epochs
        return loss

    with (
        mock.patch.object(driver, "import_driver", lambda: stub),
        cw.defaults(compiler=cw.Compiler(timed=False)),
        cw.Handler("cuda", seed=0),
        mock.patch("layers.training.epochs.warn_of_low_loss_scale"),  # which would read a 0
        _around_epochs(measured),
    ):
        model = net()
        trainer = layers.Adam(model.parameters())
        layers.fit(
            model, trainer, data, epochs + 1, batch, progress=False, keep_data_on_device=stays
        )
    return Cost(*np.median(costs[1:], axis=0).tolist())


def _network(workload: str) -> layers.Layer:
    return layers.Sequential(*WORKLOADS[workload].build(layers))


def _pooling_network() -> layers.Layer:
    """The network's size hardly changes the host's work, and this one compiles quickly."""
    return layers.Sequential(layers.AvgPool2d(56), layers.Flatten(), layers.Linear(48, 10))


def _pictures(count: int, shape: tuple[int, ...]) -> layers.data.Dataset:
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    return layers.data.Dataset(images, np.arange(count) % 10, mean=0.5, std=0.3, augment=True)


def _files(count: int, folder: Path) -> layers.data.Dataset:
    """JPEG files of ImageNet's usual size, which are decoded for each batch."""
    coarse = np.random.default_rng(0).integers(0, 256, (38, 50, 3), np.uint8)
    Image.fromarray(coarse).resize((500, 375)).save(path := folder / "picture.jpg")
    images = layers.data.images.LazyImages(np.array([str(path)] * count, object), (3, 224, 224), 8)
    augment = ["resized_crop", "flip"]
    return layers.data.Dataset(images, np.arange(count) % 10, mean=0.5, std=0.3, augment=augment)


def _print_host_costs(epochs: int, cnn_steps: int, picture_steps: int, folder: Path) -> None:
    small, large = _pictures(128 * cnn_steps, (1, 28, 28)), 256 * picture_steps
    arrays = layers.data.Arrays(*next(small.batches(len(small))))
    pictures = _pictures(large, (3, 224, 224))
    cnn = lambda: _network("cnn"), 128, _CNN_TARGET
    big = _pooling_network, 256, _PICTURES_TARGET
    print(f"{'Microseconds a step':44}  serial  target  other threads    elapsed  driver calls")
    for title, (net, batch, target), data, stays in [
        ("cnn, pictures on the GPU", cnn, small, True),
        ("cnn, float32 arrays on the GPU", cnn, arrays, True),
        ("cnn, pictures uploaded for each step", cnn, small, False),
        ("256 x 224 x 224, on the GPU", big, pictures, True),
        ("256 x 224 x 224, uploaded for each step", big, pictures, False),
        ("256 x 224 x 224, decoded from JPEG files", big, _files(large, folder), False),
    ]:
        cost = host_cost(net, data, batch, epochs, stays)
        print(
            f"{title:44}{1e6 * cost.serial:8,.0f}{1e6 * target:8,.0f}"
            f"{1e6 * max(cost.other_threads, 0):15,.0f}{1e6 * cost.elapsed:11,.0f}"
            f"{cost.driver_calls:14.1f}",
            flush=True,
        )


def fit_and_bare(workload: str, steps: int, epochs: int, stays: bool) -> tuple[float, float]:
    """The seconds of a step in `fit`, and of a jitted step on a batch that is on the device."""
    nets, batch = [_network(workload) for _ in range(2)], WORKLOADS[workload].gpu_batch
    trainers = [layers.Adam(net.parameters()) for net in nets]
    data, handler = _pictures(batch * steps, WORKLOADS[workload].shape), cw.current_handler()
    inputs, labels = map(cw.tensor, next(data.batches(batch)))
    seconds: list[tuple[float, float]] = []

    @cw.jit
    def step(x: Any, y: Any) -> None:
        cw.cross_entropy(nets[0](x), y).backward()
        trainers[0].step()

    def measured(epoch: Callable[[], float]) -> float:
        start, loss, middle = time.perf_counter(), epoch(), time.perf_counter()
        for _ in range(steps):
            step(inputs, labels)
        handler.sync()
        seconds.append((middle - start, time.perf_counter() - middle))
        return loss

    with _around_epochs(measured):
        options: dict[str, Any] = {"progress": False, "keep_data_on_device": stays}
        layers.fit(nets[1], trainers[1], data, epochs + 1, batch, **options)
    fitted, bare = (statistics.median(each) / steps for each in zip(*seconds[1:]))
    return fitted, bare


def _print_ratios(epochs: int) -> None:
    print(f"\nMilliseconds a step, in bfloat16; the target is below {_FIT_TARGET}x")
    for workload, steps in ("cnn", 469), ("vgg", 98), ("resnet50", 16):
        for stays in True, False:
            with cw.Handler("cuda", seed=0) as handler, cw.autocast(cw.DataType.BFLOAT16):
                fitted, bare = fit_and_bare(workload, steps, epochs, stays)
            print(
                f"{workload} on {handler.info.name}, data {'kept there' if stays else 'uploaded'}: "
                f"{1e3 * fitted:.3f} in fit and {1e3 * bare:.3f} bare, {fitted / bare:.2f}x",
                flush=True,
            )


def _has_gpu() -> bool:
    try:
        cw.Handler("cuda").close()
    except cw.DeviceError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.feeding", description=__doc__)
    parser.add_argument("--epochs", type=int, default=3, help="that are measured")
    parser.add_argument("--cnn-steps", type=int, default=469, help="in an epoch; MNIST has 469")
    parser.add_argument("--picture-steps", type=int, default=12, help="in an epoch at 224 x 224")
    options = parser.parse_args()
    if options.epochs < 1 or min(options.cnn_steps, options.picture_steps) < 2:
        parser.error("it needs an epoch of two steps at least")
    has_gpu = _has_gpu()
    with ExitStack() as stack:
        if not has_gpu:
            fake_gpu = importlib.import_module("tests.fake_gpu")  # only a checkout has it
            stack.enter_context(fake_gpu.FakeGPU().installed())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _print_host_costs(options.epochs, options.cnn_steps, options.picture_steps, folder)
    if has_gpu:
        _print_ratios(options.epochs)


if __name__ == "__main__":
    main()
