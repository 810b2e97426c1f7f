"""The step finishes a stored batch to the very bits that `batches` gives."""

import zlib

import numpy as np
import pytest

import cudnnwrap as cw
from layers.data import Dataset, MaskDataset
from layers.data.prefetching import StoredPass


def pictures(kind, augment, dtype=np.uint8, shape=(3, 16, 24)):
    rng = np.random.default_rng(0)
    images = rng.integers(0, np.iinfo(dtype).max + 1, (10, *shape), dtype)
    if kind is Dataset:
        return Dataset(images, np.arange(10) % 3, augment=augment)
    return MaskDataset(images, rng.integers(0, 3, (10, *shape[1:]), np.uint8), augment=augment)


def shuffled(data, **options):
    return data.batches(5, np.random.default_rng(1), **options)


@pytest.mark.parametrize(
    ("kind", "augment", "dtype", "own"),
    [
        (MaskDataset, ["flip", "crop", "mixup"], np.uint8, slice(0, 3)),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [
                (Dataset, False, np.uint16, slice(None)),
                (Dataset, ["resized_crop", "flip"], np.uint8, slice(None)),
                (Dataset, ["crop", "mixup"], np.uint16, slice(2, 2)),
                (MaskDataset, ["crop", "color_jitter"], np.uint8, slice(1, 5)),
            ]
        ),
    ],
)
@pytest.mark.long_on_fake_gpu
def test_a_plan_gives_the_same_bits(h, kind, augment, dtype, own):
    data = pictures(kind, augment, dtype)
    stored = StoredPass.of(shuffled(data, share=lambda count: own))
    finish = stored.maker.finish
    finished = cw.jit(lambda x, y: (finish.inputs(x), finish.targets(y)))
    for batch, wanted in zip(stored.batches(None), shuffled(data), strict=True):
        assert batch[0]["pixels"].dtype == dtype
        with cw.autocast(cw.DataType.BFLOAT16):
            inputs, targets = finished(*batch)
        np.testing.assert_array_equal(inputs.numpy(), wanted[0][own], strict=True)
        np.testing.assert_array_equal(targets.numpy(), wanted[1], strict=True)


def test_mixup_takes_a_share_with_gaps():
    data = pictures(Dataset, "mixup")
    parts = shuffled(data, share=lambda count: slice(1, None, 2))
    for (part, _), (whole, _) in zip(parts, shuffled(data), strict=True):
        np.testing.assert_array_equal(part, whole[1::2])


@pytest.mark.parametrize(
    ("shape", "released"), [((3, 16, 24), 3301314240), ((1, 16, 16), 2952242201)]
)
def test_a_seed_gives_the_batches_that_checkpoints_were_trained_on(shape, released):
    data = pictures(MaskDataset, ["flip", "crop", "mixup"], shape=shape)
    data.mean, data.std = [0.5] * shape[0], [0.3] * shape[0]
    assert zlib.crc32(b"".join(x.tobytes() for xs in shuffled(data) for x in xs)) == released
