"""The options of `layers.data.load`."""

import numpy as np
import pytest
from PIL import Image

import layers
from layers.data import DataError, load
from tests.layers.data.idx_files import write_folder


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 0}, "size must be"),
        ({"size": (3, 8, 8)}, "size must be"),
        ({"size": 10**6}, "to 8192"),
        ({"channels": 2}, "1, 3 or 4"),
        ({"mean": [0.1, 0.2, 0.3]}, "each channel of 1"),
        ({"mean": 127.5}, "by 255"),
        ({"std": 0}, "above 0"),
        ({"augment": "rotate"}, "flip"),
        ({"classes": ["a", "b"]}, "label 2"),
        ({"classes": "abc"}, "list of names"),
    ],
)
def test_a_bad_option_is_explained(folder, options, words):
    with pytest.raises(DataError, match=words):
        layers.data.load(folder, **options)


@pytest.mark.parametrize(
    "options", [{"channels": 3}, {"size": 12, "channels": 3}, {"size": (4, 6)}]
)
def test_grey_arrays_are_converted_like_pictures(tmp_path, options):
    original = load(write_folder(tmp_path))[0].images[5, 0]
    train, _ = load(tmp_path, **options)
    ((batch, _),) = train.batches(60)
    assert batch.shape[1] == options.get("channels", 1) and batch.flags.c_contiguous
    np.testing.assert_array_equal(batch[5], train.preprocess(Image.fromarray(original)))
