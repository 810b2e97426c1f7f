"""`Arrays`, `Samples` and `Loader`: batches of users' own data."""

import threading

import numpy as np
import pytest

import cudnnwrap as cw
from layers.data import Arrays, DataError, Loader, Samples
from layers.data.adapting import as_data

X, Y = np.arange(22.0).reshape(11, 2), np.arange(11)


class StoredRows:
    def __init__(self, item=lambda n: ({"x": X[n], "n": n}, (Y[n], [n, -n]))):
        self.item, self.threads, self.asked = item, set(), []

    def __len__(self):
        return len(X)

    def __getitem__(self, number):
        self.threads.add(threading.current_thread())
        self.asked.append(number)
        return self.item(number)


def arrays():
    return Arrays({"x": X, "n": Y}, (Y, np.stack([Y, -Y], 1)))


@pytest.mark.parametrize("skip", [0, 2, 3])
def test_samples_give_the_batches_of_arrays(skip):
    expected = list(arrays().batches(4, np.random.default_rng(0)))
    assert sorted(np.concatenate([x["n"] for x, _ in expected])) == Y.tolist()
    for data in arrays(), Samples(StoredRows()):
        np.testing.assert_equal(
            list(data.batches(4, np.random.default_rng(0), skip)), expected[skip:]
        )


@pytest.mark.parametrize("own", [slice(1, 3), slice(0, 0)])
def test_a_rank_loads_only_its_own_samples(own):
    rows = StoredRows()
    inputs, (labels, _) = next(Samples(rows).batches(4, share=lambda _: own))
    np.testing.assert_equal(inputs["x"], X[own], strict=True)
    assert labels[own].tolist() == Y[own].tolist() and len(labels) == 4
    assert len(rows.asked) == max(len(X[own]), 1)


def test_samples_are_loaded_at_once_unless_told_otherwise():
    meeting = threading.Barrier(3, timeout=30)
    assert (
        len(next(Samples(StoredRows(lambda n: (meeting.wait(), n)), workers=3).batches(3))[1]) == 3
    )
    list(Samples(rows := StoredRows(), workers=0).batches(4))
    assert rows.threads == {threading.current_thread()}


def test_collate_pads_samples_of_different_lengths():
    def padded(samples):
        longest = max(len(x) for x, _ in samples)
        return [np.pad(x, (0, longest - len(x))) for x, _ in samples], [y for _, y in samples]

    rows = StoredRows(lambda n: (np.ones(n + 1), n))
    with pytest.raises(DataError, match=r"sample 1 has \(\(2,\), \(\)\); to pad them"):
        next(Samples(rows).batches(3))
    inputs, targets = next(Samples(rows, collate=padded).batches(3, share=lambda _: slice(0, 2)))
    assert (inputs.tolist(), targets.tolist()) == ([[1, 0, 0], [1, 1, 0]], [0, 1, 2])


@pytest.mark.parametrize("other", [{"a": 1, "b": 2}, {"b": 1}, (1,), 1, None])
def test_samples_must_have_the_same_parts(other):
    for pair in ({"a": 1}, other), (other, {"a": 1}):
        with pytest.raises(DataError, match="sample 0 has the shapes"):
            next(Samples([(1, targets) for targets in pair]).batches(2))


def test_a_sample_that_fails_is_named():
    with pytest.raises(ZeroDivisionError, match="in loading sample 5"):
        list(Samples(StoredRows(lambda n: (1 / (n - 5), n))).batches(4))
    with pytest.raises(DataError, match="sample 0 raised StopIteration"):
        list(Samples(StoredRows(lambda n: next(iter(()))), workers=0).batches(4))


def test_any_array_in_memory_or_in_a_file(tmp_path):
    np.save(tmp_path / "x.npy", X.astype(">f4"))
    mapped = Arrays(np.load(tmp_path / "x.npy", mmap_mode="r"), cw.tensor(Y > 3))
    inputs, targets = next(mapped.batches(5))
    np.testing.assert_equal(inputs, np.float32(X[:5]), strict=True)
    assert type(inputs) is np.ndarray and targets.dtype == bool
    assert mapped.streamed and not arrays().streamed
    assert Arrays(np.asfortranarray(X)).fingerprint() == Arrays(X).fingerprint()
    assert Arrays(X[::-1]).fingerprint() != Arrays(X).fingerprint()
    assert Arrays(np.zeros((300, 1 << 15), np.float32)).default_batch_size() == 32


@pytest.mark.parametrize(
    "inputs, targets, words",
    [
        ((X, X[1:]), Y, r"inputs\[1\] has shape \(10, 2\)"),
        ([X, X], Y, "several arrays go in a tuple"),
        (X[:0], Y[:0], "a sample at least"),
        (X, 3, r"targets has shape \(\)"),
        ((), Y, "one row for each sample"),
        ({"word": ["a"] * 11}, Y, r"inputs\['word'\] must hold numbers"),
        ([[1], [1, 2]], [0, 1], "makes no NumPy array"),
        (np.ma.masked_equal(X, 3), Y, "has masked values"),
    ],
)
def test_bad_arrays_are_named(inputs, targets, words):
    with pytest.raises(DataError, match=words):
        Arrays(inputs, targets)


@pytest.mark.parametrize(
    "batch, words",
    [((X, X, Y), r"3 parts.*\(\(a, b\), targets\)"), ((X, Y[1:]), "in batch 1, each array")],
)
def test_bad_batches_are_named(batch, words):
    with pytest.raises(DataError, match=words):
        next(Loader([batch]).batches(1))


def test_a_list_of_tensors_in_a_batch_is_several_inputs(cpu):
    (first, second), _ = next(Loader([[[cw.tensor(X), cw.tensor(Y)], Y]]).batches(1))
    assert (first.shape, second.shape) == ((11, 2), (11,))


def test_what_a_list_holds(caplog):
    assert isinstance(as_data(list(zip(X, Y)), "train", None), Samples)
    assert isinstance(as_data(list(zip(X, X)), "train", None), Samples) and not caplog.text
    assert isinstance(as_data([(X, Y)] * 3, "train", None), Loader)
    assert "Taking train as a list of batches" in caplog.text
    assert isinstance(as_data([(X, Y)] * 3, "train", 2), Samples)
    with pytest.raises(DataError, match="could be a list of batches or of samples"):
        as_data([(X, Y)] * 3, "train", len(X))


@pytest.mark.parametrize(
    "data, words",
    [
        (X, r"layers\.data\.Arrays"),
        ((X, Y), r"layers\.data\.Arrays"),
        ((arrays(), arrays()), "the first of the pair"),
        ("flowers", r"layers\.data\.load"),
        (3, "an iterable of"),
    ],
)
def test_what_is_no_data_is_refused(data, words):
    with pytest.raises(cw.ArgumentTypeError, match=words):
        as_data(data, "train", None)
