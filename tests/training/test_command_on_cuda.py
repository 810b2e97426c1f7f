"""`cudnnwrap train --device cuda`, whole and unmodified, with the stand-in as the card."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from layers.cli import main, runs
from tests.checks.launched import launched
from tests.training.idx_files import encode

pytestmark = pytest.mark.long

COUNTS = {"train": 250, "t10k": 100}  # each leaves a smaller last batch


def write_part_of_the_sample(folder):
    sample = Path(layers.data.__file__).with_name("fashion_mnist")
    folder.mkdir()
    for split, count in COUNTS.items():
        for part, header, shape in ("images-idx3", 16, (28, 28)), ("labels-idx1", 8, ()):
            name = f"{split}-{part}-ubyte"
            content = gzip.decompress((sample / f"{name}.gz").read_bytes())
            values = np.frombuffer(content, np.uint8, offset=header).reshape(-1, *shape)
            (folder / name).write_bytes(encode(values[:count]))
    return folder


@pytest.fixture
def cpu_starts_like_cuda(standin, monkeypatch):
    """From one seed, cuRAND and NumPy draw different initial weights. All other draws agree."""
    build = runs.build

    def build_with_weights_from_cuda(*arguments):
        with cw.Handler("cuda", seed=0):
            state = {name: x.numpy() for name, x in build(*arguments).state_dict().items()}
        net = build(*arguments)
        net.load_state_dict(state)
        return net

    monkeypatch.setattr(runs, "build", build_with_weights_from_cuda)


@pytest.mark.usefixtures("cpu_starts_like_cuda")
@pytest.mark.parametrize(
    ("card", "dtype", "tolerance"), [("T4", "float32", 1e-3), ("H100", "bfloat16", 3e-2)]
)
def test_the_losses_follow_the_cpus(tmp_path, card, dtype, tolerance):
    data = write_part_of_the_sample(tmp_path / "data")

    def options(device):
        sizes = "--epochs", "3", "--batch-size", "32"
        return ["--data", str(data), *sizes, "--device", device, "--out", str(tmp_path / device)]

    done = launched("-m", "layers.cli", "train", *options("cuda"), options=["--card", card])
    assert not done.returncode, done.stderr
    assert f"(stand-in, not a GPU)) in {dtype}" in done.stdout
    assert main(["train", *options("cpu")]) == 0

    cuda, cpu = (json.loads((tmp_path / x / "metrics.json").read_text()) for x in ("cuda", "cpu"))
    print(cuda["train_loss"], cpu["train_loss"], cuda["test_accuracy"], cpu["test_accuracy"])
    assert cuda["train_loss"][-1] < cuda["train_loss"][0] / 2
    assert cuda["train_loss"] == pytest.approx(cpu["train_loss"], rel=tolerance)
    assert cuda["test_accuracy"] == pytest.approx(cpu["test_accuracy"], abs=0.05)
    assert {path.name for path in (tmp_path / "cuda").iterdir()} >= {
        *("model.safetensors", "filters.png", "predictions.png")
    }
