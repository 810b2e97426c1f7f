import copy
import pickle

import numpy as np
import pytest

import cudnnwrap as cw


def test_what_was_taken_keeps_its_value(h):
    v = cw.Variable(np.arange(6.0).reshape(2, 3))
    address, taken = v._memory.address, [v.detach(), v.T, v[1], v.reshape(6)]
    v += 10
    v[0, ::2] = [-1, -2]
    v[1] = v[0, ::-1]
    assert v.numpy().tolist() == [[-1, 11, -2], [-2, 11, -1]] and v._memory.address == address
    assert [x.numpy().sum() for x in taken] == [15, 15, 12, 15]


@pytest.mark.parametrize("wrap", [lambda f: f, cw.jit])
def test_writes_see_old_values(h, wrap):
    a, b = cw.Variable(np.arange(4.0).reshape(2, 2)), cw.Variable(np.array([10.0, 20.0]))

    @wrap
    def shuffle():
        old = a.detach()
        a.assign(a.T + b)
        b.assign(old[1] - b[::-1])
        return old

    assert shuffle().numpy().tolist() == [[0, 1], [2, 3]]
    assert a.numpy().tolist() == [[10, 22], [11, 23]] and b.numpy().tolist() == [-18, -7]


@pytest.mark.parametrize(
    "write",
    [
        lambda v: v.__setitem__(..., (v * 2).T),
        lambda v: v.__setitem__(slice(None, None, -1), v + 0),
        lambda v: (v.__isub__(1), v.__setitem__(..., (v + v.T) / 2)),
    ],
)
def test_a_write_may_read_its_variable_elsewhere(h, write):
    array = np.arange(600.0 * 600).reshape(600, 600)  # several blocks, on any device
    variable = cw.Variable(array)
    cw.jit(write)(variable)
    write(array)
    np.testing.assert_array_equal(variable.numpy(), array)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[2, 0, 2]],
        np.s_[:, [1, -1], ::2],
        np.s_[[0, 1], :, [3, 3]],
        np.s_[1, np.array([True, False, True])],
    ],
)
def test_writes_by_integer_arrays(h, key):
    array = np.arange(36.0).reshape(3, 3, 4)
    variable, new = cw.Variable(array), -np.arange(array[key].size).reshape(array[key].shape)
    variable[key] = array[key] = new
    np.testing.assert_array_equal(variable.numpy(), array)


def test_a_bad_index_on_the_device_writes_nothing(h):
    v = cw.Variable([1.0, 2.0])
    with pytest.raises(IndexError, match="index 2 is out of range"):
        v[cw.tensor([0, 2])] = 5
        v.numpy()
    assert v.numpy().tolist() == [1, 2]


def test_copies_are_their_own(cpu):
    v = cw.Variable([1.0], requires_grad=False)
    copies = [copy.copy(v), copy.deepcopy(v), *pickle.loads(pickle.dumps([v, v + 0]))]
    v += 1
    assert [(type(x).__name__, x.item(), x.requires_grad) for x in copies] == [
        *[("Variable", 1, False)] * 3,
        ("Tensor", 1, False),
    ]


def test_tensors_cannot_be_changed(cpu):
    array = np.ones(3, np.float32)
    x = cw.tensor(array)
    array[0] = x.numpy()[1] = 5
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[2] = 5
    with pytest.raises(TypeError, match="never changes"):
        x[0] = 5
    assert x.numpy().tolist() == [1, 1, 1]


def test_gradients_add_up_and_can_be_confined(cpu):
    a, b, unused = cw.Variable(2.0), cw.Variable(3.0), cw.Variable(1.0)
    y = a * b * a
    y.backward()
    y.backward(inputs=[a])
    assert (a.grad.item(), b.grad.item(), unused.grad) == (24, 4, None)
    with cw.no_grad(), pytest.raises(cw.StateError, match="no variable"):
        (a * b).backward()


def test_keeping_a_loss_does_not_keep_its_activations(cpu):
    w, losses = cw.Variable(np.ones(100_000, np.float32)), []
    for _ in range(20):
        losses.append(cw.tanh(w * 2).sum())
        losses[-1].backward()
        w -= w.take_grad()
    assert cpu.memory_stats().in_use < 5 * 400_000
    with pytest.raises(cw.StateError, match="history was freed"):
        losses[0].backward()


@pytest.mark.long
def test_a_chain_of_100_000_ops_runs_backward_and_is_freed(cpu):
    x = y = cw.Variable(1.0)
    for _ in range(100_000):
        y = -y
    y.backward()
    assert x.grad.item() == 1 and cpu.memory_stats().in_use > 100_000
    del y
    assert cpu.memory_stats().in_use < 10_000


def test_a_long_jitted_chain_needs_no_recursion(cpu):
    x = cw.Variable(1.0)

    @cw.jit
    def chain():
        y = x
        for _ in range(3000):
            y = y + x
        y.backward()
        return x.take_grad()

    assert chain().item() == 3001


def test_wrong_writes_change_nothing(cpu):
    v, count = cw.Variable([1.0, 2.0]), cw.Variable(3)
    for action, words in [
        (lambda: v.assign([1, 2, 3]), r"shape \(3,\)"),
        (lambda: v.assign(np.ones(1)), r"shape \(1,\)"),
        (lambda: count.__itruediv__(2), "cannot hold float32"),
        (lambda: count.assign(1.5), "cannot hold"),
        (lambda: setattr(count, "requires_grad", True), "no gradient"),
        (lambda: setattr(v, "grad", 1.0), r"gradient of shape \(\)"),
    ]:
        with pytest.raises(cw.Error, match=words):
            action()
    assert (v.numpy().tolist(), count.item()) == ([1, 2], 3)


@pytest.mark.parametrize("wrap", [lambda f: f, cw.jit], ids=["plain", "jit"])
def test_a_write_through_data_is_made(h, wrap):
    w = cw.Variable(np.ones(3, np.float32))

    def write(zeros):
        w.data = zeros
        w.data -= 2

    wrap(write)(cw.zeros(3))
    assert w.tolist() == [-2] * 3 and not w.data.requires_grad


def test_no_other_write_is_dropped_in_silence(cpu):
    w = cw.Variable(np.ones((2, 2), np.float32))
    w.sum().backward()
    for write in [
        lambda: setattr(w.grad, "data", np.zeros((2, 2))),
        lambda: setattr(w, "data", np.zeros(2)),
        lambda: setattr(w, "dtype", cw.DataType.FLOAT16),
        lambda: setattr(w, "shape", (4,)),
        lambda: setattr(w.detach(), "requires_grad", True),
        lambda: w.data.__setitem__(0, 0),
        lambda: w[0].__setitem__(0, 0),
        lambda: w.T.__setitem__(0, 0),
        lambda: np.asarray(w.data).fill(0),
    ]:
        with pytest.raises((cw.Error, AttributeError, ValueError)):
            write()
    assert w.tolist() == w.grad.tolist() == [[1, 1]] * 2


def add_element(w, values, *, index):
    return w + cw.take(values * 2, index)


def test_a_formula_takes_one_element_of_a_symbol(cpu):
    w = cw.Variable([1.0, 2.0])
    cw.update(add_element, [w], [10.0, 20.0, 30.0], index=-2)
    assert w.tolist() == [41, 42]
    with pytest.raises(cw.BadIndexError, match="index 3 is out of range"):
        cw.update(add_element, [w], [10.0, 20.0, 30.0], index=3)
    with pytest.raises(cw.ShapeError, match="must have one axis"):
        cw.update(add_element, [w], [[10.0]], index=0)


def test_update_reads_a_variable_that_it_also_writes_as_it_was(cpu):
    w = cw.Variable([1.0, 2.0])
    cw.update(add_element, [w], w, index=0)
    assert w.tolist() == [3, 4]


@pytest.mark.parametrize("wrap", [lambda step: step, cw.jit], ids=["plain", "jit"])
@pytest.mark.filterwarnings("ignore:jit compiles")
def test_options_reach_a_formula_as_they_are_whatever_their_names(cpu, wrap):
    def formula(w, mean, *, count, options):
        return mean * (count if type(count) is int else 0) + options[0]

    w = cw.Variable(np.zeros(3, np.float32))
    step = wrap(lambda x: cw.update(formula, [w], x.mean(0), count=len(x), options=(0.5, 0.9)))
    for length in range(2, 9):
        step(cw.ones((length, 3)))
        np.testing.assert_allclose(w.numpy(), length + 0.5, rtol=1e-6)
