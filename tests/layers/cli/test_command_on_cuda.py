"""`cudnnwrap train --device cuda`, whole and unmodified, on the fake GPU."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest

import layers
from layers.cli import main
from tests.fake_gpu.card import CARDS
from tests.fake_gpu.tests.launched import launched
from tests.layers.data.idx_files import encode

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


def assert_kernels_ran_from_ptx(scratch, card):
    """The fake GPU's folder holds NVRTC's PTX for this GPU, and a host library of each kernel."""
    modules = [path.read_text() for path in scratch.glob("*/*.ptx")]
    assert all(f".target sm_{CARDS[card].architecture}" in ptx for ptx in modules)
    kernels = {name for ptx in modules for name in re.findall(r"\.entry (\w+)", ptx)}
    libraries = b"".join(path.read_bytes() for path in scratch.glob("*/*.so"))
    assert kernels and all(f"cw_kernel_{name}".encode() in libraries for name in kernels)


# Rounding errors grow from epoch to epoch. Another seed moves the first loss by 5%, and a rate
# that is a tenth higher moves the second by 3%.
@pytest.mark.parametrize(
    ("card", "dtype", "tolerances"),
    [("T4", "float32", (1e-4, 2e-3, 5e-3)), ("H100", "bfloat16", (0.015, 0.015, 0.03))],
)
def test_the_losses_follow_the_cpus(tmp_path, card, dtype, tolerances):
    data, scratch = write_part_of_the_sample(tmp_path / "data"), tmp_path / "scratch"
    scratch.mkdir()

    def arguments(device):
        sizes = "--epochs", "3", "--batch-size", "32"
        out = str(tmp_path / device)
        return ["train", "--data", str(data), *sizes, "--device", device, "--out", out]

    command = "-m", "layers.cli", *arguments("cuda")
    done = launched(*command, options=["--card", card], TMPDIR=str(scratch))
    assert not done.returncode, done.stderr
    assert f"(fake GPU, not a GPU)) in {dtype}" in done.stdout
    assert_kernels_ran_from_ptx(scratch, card)
    for name in "model.safetensors", "filters.png", "predictions.png":
        assert (tmp_path / "cuda" / name).stat().st_size

    assert main(arguments("cpu")) == 0
    cuda, cpu = (json.loads((tmp_path / x / "metrics.json").read_text()) for x in ("cuda", "cpu"))
    print(cuda["train_loss"], cpu["train_loss"], cuda["test_accuracy"], cpu["test_accuracy"])
    np.testing.assert_array_less(
        abs(np.divide(cuda["train_loss"], cpu["train_loss"]) - 1), tolerances
    )
    assert cuda["train_loss"][-1] < cuda["train_loss"][0] / 2
    assert cuda["test_accuracy"] == pytest.approx(cpu["test_accuracy"], abs=0.05)
