"""The distributions themselves are among the cases in layers/selftest/cases/random.py."""

import numpy as np
import pytest

import cudnnwrap as cw


def draw(h, operation):
    buffer = h.buffer(np.full(operation.output.shape, np.nan), operation.output)
    operation(buffer)
    return buffer.read(operation.output)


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


@pytest.mark.parametrize("normal", [False, True])
def test_an_array_is_the_same_on_every_device(h, normal):
    with cw.Handler("cpu", seed=h.seed) as cpu:
        prepare = cpu.curand.normal if normal else cpu.curand.uniform
        expected = draw(cpu, prepare(cw.TensorDescriptor((3, 5))))
    np.testing.assert_array_equal(h.curand.array((3, 5), normal), expected, strict=True)
