"""What `fit` returns."""

import numpy as np
import pytest

import layers
from tests.layers.training.small_run import run


def test_accuracies_are_indexed_by_epoch(cpu, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run((data[0], None), checkpoint="~/run", callbacks=[lambda _: True])
    history = run(data, checkpoint="~/run", resume=True)[1]
    assert np.isnan(history.accuracy).tolist() == [True, False, False]
    assert (tmp_path / "run").exists()


def test_a_history_plots_itself(tmp_path):
    pytest.importorskip("matplotlib")
    figure = layers.History([3, 2], [0.5, 0.75]).plot(tmp_path / "history.png")
    assert [list(axes.lines[0].get_ydata()) for axes in figure.axes] == [[3, 2], [0.5, 0.75]]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
