import numpy as np
import pytest

import cudnnwrap as cw


def draw(h, operation):
    buffer = h.buffer(np.full(operation.output.shape, np.nan), operation.output)
    operation(buffer)
    return buffer.read(operation.output)


@pytest.mark.parametrize("dtype", [cw.DataType.FLOAT32, cw.DataType.FLOAT64])
def test_distributions(h, dtype):
    many = cw.TensorDescriptor((20_001,), dtype)
    uniform, normal = draw(h, h.curand.uniform(many)), draw(h, h.curand.normal(many, 3, 2))
    assert 0 < uniform.min() < 0.01 and 0.99 < uniform.max() <= 1
    assert (uniform.mean(), normal.mean(), normal.std()) == pytest.approx((0.5, 3, 2), abs=0.05)


def test_the_seed_decides(make_handler):
    def two_draws(seed):
        h = make_handler(seed=seed)
        return [draw(h, h.curand.normal(cw.TensorDescriptor((3,)))).tolist() for _ in range(2)]

    first, second = two_draws(5)
    assert np.isfinite(first).all() and first != second
    assert two_draws(5) == [first, second] != two_draws(6)


def test_a_draw_cannot_be_captured(h):
    uniform, buffer = h.curand.uniform(cw.TensorDescriptor((4,))), h.allocate(16)
    with pytest.raises(cw.StateError, match="cannot be captured"), h.capture():
        uniform(buffer)


def test_only_float32_and_float64(h):
    with pytest.raises(TypeError, match="float32 or float64"):
        h.curand.uniform(cw.TensorDescriptor((4,), cw.DataType.FLOAT16))


@pytest.mark.parametrize("dtype", [cw.DataType.FLOAT32, cw.DataType.FLOAT64])
def test_log_normal(h, dtype):
    logarithms = np.log(draw(h, h.curand.log_normal(cw.TensorDescriptor((20_001,), dtype), 1, 0.5)))
    assert (logarithms.mean(), logarithms.std()) == pytest.approx((1, 0.5), abs=0.02)


def test_generators_differ_and_offsets_skip(h):
    uniform, sequences = h.curand.uniform(cw.TensorDescriptor((12,))), set()
    for generator in cw.GeneratorType:
        h.curand.seed(7, generator=generator)
        sequences.add(tuple(whole := draw(h, uniform)))
        if generator.name.startswith("MT"):
            with pytest.raises(ValueError, match="no offset"):
                h.curand.seed(7, 5, generator)
        else:
            h.curand.seed(7, 5, generator)
            np.testing.assert_array_equal(draw(h, uniform)[:7], whole[5:])
    assert len(sequences) == len(cw.GeneratorType)
