"""Fixtures of the training tests."""

import pytest

import layers
from tests.layers.data.idx_files import write_folder


@pytest.fixture
def data(tmp_path):
    return layers.data.load(write_folder(tmp_path / "data"), augment=True)
