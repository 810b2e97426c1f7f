"""Each generator of the fake cuRAND."""

import numpy as np
import pytest

from tests.fake_gpu.tests.legacy import refused
from tests.fake_gpu.tests.raw import Failed

XORWOW, MRG32K3A, MTGP32, MT19937, PHILOX = KINDS = 101, 121, 141, 142, 161


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("suffix", "dtype"), [("", np.float32), ("Double", np.float64)])
def test_log_normals(raw, kind, suffix, dtype):
    generator, x = raw.create("curandCreateGenerator", kind), raw.empty(8000)
    raw.curandSetStream(generator, int(raw.stream))
    generate = getattr(raw, f"curandGenerateLogNormal{suffix}")
    generate(generator, x, 1000, 1.0, 0.5)
    logs = np.log(raw.download(x, 1000, dtype))
    np.testing.assert_allclose([logs.mean(), logs.std()], [1, 0.5], atol=0.06)
    refused(raw, "an odd count", generate, generator, x, 3, 1.0, 0.5)
    raw.curandDestroyGenerator(generator)


@pytest.mark.parametrize("kind", [MTGP32, MT19937])
def test_the_twisters_have_no_offset(raw, kind):
    with pytest.raises(Failed, match="103"):
        raw.curandSetGeneratorOffset(raw.create("curandCreateGenerator", kind), 4)
