"""Every example, and every block of Python in the manual, runs on every device.

On the CPU, a block must also print the output that its page shows.
"""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap import Handler  # which `on_this_device` does not replace
from tests import manual
from tests.manual import ROOT

SHORT_EXAMPLES = [x for x in sorted(ROOT.glob("examples/*.py")) if "def main(" not in x.read_text()]
PAGES = [
    pytest.param(x, id=x.name, marks=[pytest.mark.long] if x in manual.TUTORIALS else [])
    for x in manual.PAGES
    if manual.BLOCK.search(x.read_text())
]


@pytest.fixture(autouse=True)
def on_this_device(h, tmp_path, monkeypatch):
    make, device = cw.Handler, h.device
    monkeypatch.setattr(cw, "Handler", lambda *_, **options: make(**{**options, "device": device}))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", SHORT_EXAMPLES, ids=lambda path: path.name)
@pytest.mark.long_on_fake_gpu
def test_example(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out


@pytest.mark.long
def test_the_fashion_example_on_the_sample(device, capsys):
    if device == "fake_gpu":
        pytest.skip("the fake GPU is too slow for an epoch")
    main = runpy.run_path(str(ROOT / "examples/fashion_mnist.py"))["main"]
    main(ROOT / "layers/data/fashion_mnist", epochs=1)
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) > 65


@pytest.mark.long
def test_the_level_1_lenet_on_the_sample(device, capsys):
    if device == "fake_gpu":
        pytest.skip("the fake GPU is too slow for an epoch")
    runpy.run_path(str(ROOT / "examples/lenet_level_1.py"))["main"](
        ROOT / "layers/data/fashion_mnist"
    )
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) > 65


@pytest.mark.long
def test_the_gpt_learns_its_text(device, capsys):
    if device == "fake_gpu":
        pytest.skip("the fake GPU is too slow for this training")
    runpy.run_path(str(ROOT / "examples/gpt.py"))["main"]()
    printed = capsys.readouterr().out
    assert float(re.findall(r"loss ([\d.]+)", printed)[-1]) < 0.2
    assert "Permission is hereby granted" in printed


@pytest.mark.long
def test_the_lstm_learns_from_sequences_of_different_lengths(device, capsys):
    if device == "fake_gpu":
        pytest.skip("the fake GPU is too slow for this training")
    runpy.run_path(str(ROOT / "examples/lstm.py"))["main"]()
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) > 98


@pytest.mark.long_on_fake_gpu
def test_the_level_1_lenet_has_the_gradients_of_automatic_differentiation(h):
    net = runpy.run_path(str(ROOT / "examples/lenet_level_1.py"))["LeNet"](h, batch=3)
    images, labels = np.random.default_rng(0).random((3, 1, 28, 28), np.float32), [4, 0, 9]
    weights = [x.data.read(x.layout) for x in net.parameters]

    def loss_of(weights):
        x, pairs = images.astype(np.float64), list(zip(weights[::2], weights[1::2]))
        for (w, bias), padding in zip(pairs, (2, 0)):
            x = cw.max_pool2d(cw.relu(cw.conv2d(x, w, padding=padding) + bias), 2)
        for w, bias in pairs[2:]:
            x = cw.relu(logits := x.reshape(3, -1) @ w + bias)
        return cw.cross_entropy(logits, labels)

    with Handler("cpu"):
        loss, gradients = cw.value_and_grad(loss_of)([cw.tensor(x, "float64") for x in weights])
    net.train(images, labels)
    assert net.last_loss() == pytest.approx(loss.item(), 1e-5)
    for parameter, expected in zip(net.parameters, gradients, strict=True):
        actual = parameter.gradient.read(parameter.layout)
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-5)
    net.train(images, labels)
    assert net.last_loss() < loss.item()


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.long_on_fake_gpu
def test_page(page, device):
    if page.name in ("README.md", "classifier.md") and device == "fake_gpu":
        pytest.skip("the fake GPU is too slow for an epoch")
    names, outputs = {"__name__": "__main__"}, 0
    for block, printed in manual.run(page, names):
        shown, varies = block["output"], block["varies"]
        outputs += shown is not None
        if shown is not None and device == "cpu":
            assert manual.stable_part(printed, varies) == manual.stable_part(shown, varies)
    assert "cw" in names
    assert outputs == page.read_text().count("<!-- output"), "an output is not where it is read"
    assert all(Path(picture.name).is_file() for picture in manual.pictures(page))
