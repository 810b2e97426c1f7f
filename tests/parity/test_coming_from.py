"""What docs/coming-from.md says of the calls that look like PyTorch's."""

import re

import numpy as np
import pytest
import torch

import cudnnwrap as cw
import layers
from tests.manual import ROOT

SECTION = (ROOT / "docs/coming-from.md").read_text().split("### ")[1]
ROWS = re.findall(r"(?m)^\| `(.*?)` \| `(.*?)` \| .* \| `(.*?)` \|$", SECTION)
NAMES = {
    "np": np,
    "torch": torch,
    "nn": torch.nn,
    "F": torch.nn.functional,
    "cw": cw,
    "layers": layers,
}


def result(call, library):
    """The type, shape and values of each array that the call gives."""
    values = np.random.default_rng(0).permutation(24).astype(np.float32) / 8
    x, cube = library.tensor(values[:12].reshape(2, 6)), library.tensor(values.reshape(2, 3, 4))
    found = eval(call, {**NAMES, "np": np, "x": x, "cube": cube})
    arrays = map(np.asarray, found if isinstance(found, tuple | list) else [found])
    return [(a.dtype, a.shape, a.ravel().tolist()) for a in arrays]


def test_every_row_is_read():
    assert len(ROWS) == SECTION.count("\n| `") > 0


@pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:torch.meshgrid")
@pytest.mark.parametrize(("theirs", "lookalike", "instead"), ROWS, ids=[row[0] for row in ROWS])
def test_a_call_that_looks_the_same(cpu, theirs, lookalike, instead):
    expected = [(*kind, pytest.approx(values, 1e-5)) for *kind, values in result(theirs, torch)]
    assert result(lookalike, cw) != expected
    assert result(instead, cw) == expected


def test_a_state_dict_is_a_copy_only_here(cpu):
    for net, changes in (torch.nn.Linear(1, 1), True), (layers.Linear(1, 1), False):
        net.state_dict()["weight"] *= 0
        assert (net.weight.item() == 0) == changes
