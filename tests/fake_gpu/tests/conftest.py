import pytest

from tests.fake_gpu.tests.raw import Raw
from tests.tools import need_compiler, need_cuda_wheels


@pytest.fixture
def raw():
    """A test must account, with `raw.caught`, for each violation that it causes."""
    need_compiler()
    need_cuda_wheels()
    raw = Raw()
    yield raw
    assert raw.device.violations == []
