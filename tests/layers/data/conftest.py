"""Fixtures of the data tests."""

import pytest

from tests.layers.data.idx_files import write_folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path)
