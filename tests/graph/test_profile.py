import contextlib
import json
import types

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from cudnnwrap.graph import nvtx_ranges


def training_step():
    net = layers.Sequential(layers.Linear(4, 8), layers.ReLU(), layers.Linear(8, 2))

    @cw.jit
    def step(x):
        y = net(x)
        with cw.named_scope("loss"):
            loss = (y * y).mean()
        return cw.gradients(loss, net.parameters())

    return step


@pytest.mark.long_on_fake_gpu
def test_rows_name_layers_and_shapes_and_add_up(h, tmp_path):
    step = training_step()
    step(np.ones((5, 4), np.float32))
    profile = step.plan.profile(trace=tmp_path / "trace.json")
    assert isinstance(profile, list) and [name for name, _ in profile] == step.plan.steps
    first = profile.rows[0]
    inside = ["0 (Linear)", "1 (ReLU)"] if h.cudnn.fused_products else ["0 (Linear)"]
    assert (first.layers, first.inputs[0], first.outputs) == (inside, (5, 4), [(5, 8)])
    totals = profile.by_layer()
    assert {"2 (Linear)", "gradient of 0 (Linear)", "gradient of 1 (ReLU)"} <= totals.keys()
    assert "gradient of loss" in totals
    assert sum(totals.values()) == pytest.approx(profile.total)
    assert sum(row.share for row in profile.rows) == pytest.approx(1)
    lines = str(profile).splitlines()
    assert "0 (Linear)" in lines[1] and "-> (5, 8)" in lines[1]
    assert lines[len(profile) + 1].split()[-2:] == ["100.0%", "Total"]

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [x["dur"] for x in events] == [seconds * 1e6 for _, seconds in profile]
    assert events[0]["name"].startswith(f"{' + '.join(inside)}: matmul")
    assert events[1]["ts"] == events[0]["dur"]
    with pytest.raises(cw.ArgumentError, match="cannot be written"):
        profile.write_trace(tmp_path / "trace.json" / "trace.json")
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]


def test_names_survive_templates_and_folding(cpu):
    net = layers.Sequential(layers.Conv2d(2, 2, 1), layers.BatchNorm2d(2), layers.ReLU()).eval()
    f = cw.jit(net)
    for size in 2, 3, 4:
        f(cw.ones((size, 2, 3, 3)))
        (row,) = [row for row in f.plan.profile().rows if row.step.startswith("convolution")]
        after = ["1 (BatchNorm2d)", "2 (ReLU)"] if cpu.cudnn.fused_products else []
        assert row.layers == ["0 (Conv2d)", *after] and row.outputs == [(size, 2, 3, 3)]


@pytest.mark.long_on_fake_gpu
def test_a_gpus_steps_are_nvtx_ranges(h, monkeypatch):
    seen = []

    class annotate(contextlib.AbstractContextManager):
        def __init__(self, message, domain):
            self.message = f"{domain}/{message}"

        def __exit__(self, *error):
            seen.append(self.message)

    nvtx = types.SimpleNamespace(annotate=annotate)
    monkeypatch.setattr(nvtx_ranges, "_attached_nvtx", lambda: nvtx)
    step, x = training_step(), np.ones((5, 4), np.float32)
    with cw.defaults(evaluator=cw.Plan.run_steps):
        step(x)
        seen.clear()
        step(x)
    assert len(seen) == (len(step.plan.steps) if h.info.asynchronous else 0)
    assert all(x.startswith("cudnnwrap/0 (Linear): matmul") for x in seen[:1])


def test_two_networks_keep_their_layers_apart(cpu):
    encoder, decoder = (layers.Sequential(layers.Linear(4, 4, bias=False)) for _ in range(2))
    both = cw.jit(lambda x: decoder(encoder(decoder(x))))
    both(cw.ones((2, 4)))
    names = [f"0 (Linear) of network {n}" for n in (1, 2, 1)]
    profile = both.plan.profile()
    assert [row.layers for row in profile.rows if row.step == "matmul"] == [[x] for x in names]
    assert set(profile.by_layer()) == set(names)


def test_a_trace_replaces_only_a_trace(cpu, tmp_path, monkeypatch):
    double, path = cw.jit(lambda x: x + x), tmp_path / "new" / "folder" / "trace.json"
    double(cw.ones(2))
    for _ in range(2):
        double.plan.profile(trace=path)
        assert json.loads(path.read_text())["traceEvents"]
    path.write_text('{"traceEvents": []}')
    monkeypatch.setattr(type(double.plan), "_works", None)  # the path is checked before any run
    with pytest.raises(cw.ArgumentError, match="exists, and is not a trace"):
        double.plan.profile(trace=path)
    assert path.read_text() == '{"traceEvents": []}'
