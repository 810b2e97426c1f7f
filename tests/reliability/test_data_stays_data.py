"""No file is run, and no name becomes code or a path."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cudnnwrap as cw
import layers
from layers.cli import main


class Unpickled:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_nothing_is_unpickled(cpu, tmp_path):
    tripwire = Unpickled(tmp_path / "unpickled")
    (tmp_path / "cifar").mkdir()
    for name in ("model.safetensors", "model.pt", "set.npz", "cifar/data_batch_1"):
        (tmp_path / name).write_bytes(pickle.dumps(tripwire))
    sound = {"x": np.zeros((4, 8, 8), np.uint8), "y": [0, 1, 0, 1], "classes": ["a", "b"]}
    for key in sound:
        np.savez(tmp_path / f"{key}.npz", **{**sound, key: np.array([tripwire] * 4)})
    for path in list(tmp_path.iterdir()):
        for read in (layers.data.load, layers.load, cw.from_image):
            with pytest.raises(cw.Error, match=path.name):
                read(path)
    assert main(["predict", str(tmp_path), "picture.png", "--device", "cpu"]) == 1
    assert not os.path.exists(tripwire.folder)


def test_postscript_under_a_pictures_name_is_not_run(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "cat.jpg", "EPS")
    with pytest.raises(cw.ArgumentError, match=r"cat\.jpg.*EPS.*program"):
        cw.open_image(tmp_path / "cat.jpg")


def test_no_name_reaches_a_kernel(fake_gpu):
    name = "marker */ \n#error marker"
    with cw.Handler("cuda") as h:
        net, w = type(name, (layers.Sequential,), {})(), cw.Variable([1.0, 2.0], name=name)
        net.append(layers.Linear(2, 2))
        setattr(net[0], name, w)

        def formula(x):
            return x * 2

        formula.__name__ = formula.__qualname__ = name
        kernel = h.kernels.elementwise(formula, cw.TensorDescriptor((2,)))
        step = cw.jit(lambda batch, label: {label: net(cw.launch(kernel, batch[name])) * 0 + w})
        assert step({name: cw.tensor([1.0, 1.0], name=name)}, name)[name].tolist() == [1, 2]
        p = cw.placeholder(2, name=name)
        assert cw.evaluate(p * w, {p: [2, 2]}).tolist() == [2, 4]
        with pytest.raises(cw.ArgumentError, match="kernel's name"):
            h.kernels.raw("", name, [])
    assert fake_gpu.sources and not any("marker" in source for source in fake_gpu.sources)


def test_no_label_becomes_a_path(tmp_path, monkeypatch, capsys):
    classes = ["../../escaped", str(tmp_path / "escaped"), "a/b\n", "{0}%s"]
    (here := tmp_path / "deep" / "down").mkdir(parents=True)
    monkeypatch.chdir(here)
    np.savez("set.npz", x=np.zeros((20, 8, 8), np.uint8), y=classes * 5)
    Image.new("L", (8, 8)).save("..picture.png")
    before = set(tmp_path.rglob("*"))
    for command in (
        "train --data set.npz --epochs 1 --out run",
        "predict run ../down/..picture.png --top 4",
        "inspect run ../down/..picture.png",
    ):
        assert main([*command.split(), "--device", "cpu"]) == 0
    assert "../../escaped" in capsys.readouterr().out
    written = {path.relative_to(here) for path in set(tmp_path.rglob("*")) - before}
    assert all(path.is_relative_to("run") for path in written)
    assert Path("run/maps/..picture.png") in written and "escaped" not in str(written)
