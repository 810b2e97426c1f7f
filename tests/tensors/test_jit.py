"""A jitted call gives what the plain call gives, or raises."""

import collections
import dataclasses
import functools
import gc
import itertools
import time
import types
import warnings

import numpy as np
import pytest

import cudnnwrap as cw
import layers

pytestmark = pytest.mark.usefixtures("cpu")

ONE = np.ones(2, np.float32)
SCALE = 2.0


class Recordings:
    """Counts how often a function's Python runs, in a way that no guard sees."""

    def __init__(self):
        self.tick = itertools.count().__next__

    def __len__(self):
        return int(repr(self.tick.__self__)[6:-1])


def warm(function, *arguments):
    """After this, the next calls fall between two of jit's own checks."""
    jitted = cw.jit(function)
    for _ in range(8):
        jitted(*arguments)
    return jitted


def first(tensor):
    return tensor.numpy().flat[0]


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "left right")

    @cw.jit
    def mix(batch, *, power):
        return {"y": Pair(batch["x"][0] ** power, [batch["x"][1], None]), "n": power}

    for value in (2.0, 3.0):
        result = mix({"x": (ONE * value, cw.tensor(ONE))}, power=3)
        assert (first(result["y"].left), first(result["y"].right[0])) == (value**3, 1)
        assert result["n"] == 3 and result["y"].right[1] is None


def test_records_at_calls_1_2_4_8_or_always():
    for check, expected in ((False, 5), (True, 20)):
        recordings = Recordings()
        jitted = cw.jit(check=check)(lambda x, r=recordings: (r.tick(), x + 1)[1])
        plans = {(jitted(ONE), jitted.plan)[1] for _ in range(20)}
        assert (len(recordings), len(plans)) == (expected, 1)


def test_shapes_types_values_and_modes_select_plans():
    w = cw.Variable(np.eye(2, dtype=np.float32))
    jitted = warm(lambda x, k: x @ w * k, ONE, 1)
    assert jitted(np.ones((3, 2)), 1).numpy().shape == (3, 2)
    assert np.signbit([first(jitted(ONE, k)) for k in (0.0, -0.0)]).tolist() == [False, True]
    with cw.autocast():
        assert jitted(ONE, 1).dtype is cw.DataType.BFLOAT16
    with cw.no_grad():
        assert not jitted(ONE, 1).requires_grad


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Computing:
    factor = 2.0

    def __init__(self):
        self._inner = {"scale": 2.0}

    @property
    def scale(self):
        return self._inner["scale"]

    @classmethod
    def by_class(cls, x):
        return x * cls.factor

    def apply(self, x):
        return x * self.factor


def by_global(x):
    return x * SCALE


def settings_that_change():
    space, slotted, computing, table = (
        types.SimpleNamespace(scale=2.0),
        Slotted(),
        Computing(),
        {"k": 2.0},
    )
    nested, array, other, number = [{"cfg": Slotted()}], np.full(2, 2, np.float32), Computing(), 2.0
    subclass = type("Subclass", (Computing,), {"__module__": __name__})
    patched, chained, lookup = subclass(), collections.ChainMap({}, table), table.get
    key, tensors = "k", [cw.tensor(2.0)]
    proxy, view, listed = types.MappingProxyType(table), table.values(), collections.UserList([2.0])
    largest, library = np.max, types.SimpleNamespace(numpy=np)

    def marked(x):
        return x * marked.scale

    marked.scale = 2.0

    def preferring(x):
        try:
            return x * table["late"]
        except KeyError:
            return x * table["k"]

    def aliased(x):
        for entry in nested:
            cfg = entry["cfg"]
        return x * cfg.scale

    def set_number():
        nonlocal number
        number = 3.0

    class Closing(layers.Layer):
        def forward(self, x):
            return x * number

    def put(container, at, value=3.0):
        return lambda: container.__setitem__(at, value)

    def set_on(owner, name="scale"):
        return lambda: setattr(owner, name, 3.0)

    return {
        "global, in a helper": (lambda x: by_global(x), put(globals(), "SCALE")),
        "closure": (lambda x: x * number, set_number),
        "closure of a method": (layers.Sequential(Closing()), set_number),
        "attribute": (lambda x: x * space.scale, set_on(space)),
        "slot": (lambda x: x * slotted.scale, set_on(slotted)),
        "property": (lambda x: x * computing.scale, put(computing._inner, "scale")),
        "bound method": (other.apply, set_on(other, "factor")),
        "class attribute": (subclass().apply, set_on(subclass, "factor")),
        "item": (lambda x: x * table["k"], put(table, "k")),
        "computed key": (lambda x: x * table[key], put(table, "k")),
        "computed attribute": (lambda x: x * getattr(space, "sc" + key[:0] + "ale"), set_on(space)),
        "alias": (aliased, set_on(nested[0]["cfg"])),
        "returned object": (lambda x: x * (lambda: space)().scale, set_on(space)),
        "default": (lambda x, cfg=space: x * cfg.scale, set_on(space)),
        "partial": (functools.partial(lambda cfg, x: x * cfg.scale, space), set_on(space)),
        "inner jit": (cw.jit(lambda x: x * space.scale), set_on(space)),
        "absent attribute": (lambda x: x * getattr(space, "late", 2.0), set_on(space, "late")),
        "class method": (subclass().by_class, set_on(subclass, "factor")),
        "replaced method": (
            lambda x: patched.apply(x),
            lambda: setattr(subclass, "apply", lambda self, x: x * 3),
        ),
        "other mapping": (lambda x: x * chained["k"], put(table, "k")),
        "builtin method": (lambda x: x * lookup("k"), put(table, "k")),
        "absent item": (preferring, put(table, "late")),
        "read-only mapping": (lambda x: x * proxy["k"], put(table, "k")),
        "view of a dict": (lambda x: x * sum(view), put(table, "k")),
        "other list": (lambda x: x * listed[0], put(listed, 0)),
        "attribute of a function": (marked, set_on(marked)),
        "tensor": (lambda x: x * tensors[0], put(tensors, 0, cw.tensor(3.0))),
        "array": (lambda x: x * array[::-1], put(array, ...)),
        "array, through NumPy": (lambda x: x * float(array.max()), put(array, ...)),
        "array, through an alias": (lambda x: x * largest(array), put(array, ...)),
        "array, through a held module": (lambda x: x * library.numpy.max(array), put(array, ...)),
        "array, both ways": (lambda x: (x * array + float(array[0])) / 2, put(array, ...)),
    }


with cw.Handler("cpu"):
    CHANGES = list(settings_that_change())


@pytest.mark.parametrize("case", CHANGES)
def test_the_next_call_sees_a_change(case, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    function, change = settings_that_change()[case]
    jitted = warm(function, ONE)
    assert first(jitted(ONE)) == 2
    change()
    assert first(jitted(ONE)) == 3


def test_a_closed_over_array_is_an_input():
    array, recordings = np.zeros(2, np.float32), Recordings()

    def add(x):
        recordings.tick()
        return (x + array).max() * len(array) / 2

    jitted, plans = cw.jit(add), set()
    for value in range(30):
        array[:] = value
        assert first(jitted(ONE)) == value + 1
        plans.add(jitted.plan)
    assert len(plans) == 1 and len(recordings) == 5


@pytest.mark.parametrize("largest", ["method", "builtin", "numpy", "index", "branch", "not"])
def test_an_array_that_python_computes_with_is_never_stale(largest):
    a = np.array([1.0, 2.0], np.float32)
    first_only = a[:1]
    function = {
        "method": lambda x: x * a / a.max(),
        "builtin": lambda x: x * a / max(a),
        "numpy": lambda x: x * a / np.max(a),
        "index": lambda x: x * a / (a[0] if a[0] > 2 else 2),
        "branch": lambda x: x * a * (2 if a @ a > 9 else 1),
        "not": lambda x: x * (not first_only > 2.4),
    }[largest]
    jitted = cw.jit(function)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(12):
            a[0] += 0.15
            np.testing.assert_allclose(jitted(ONE).numpy(), function(ONE), rtol=1e-6)


def test_an_array_is_changed_in_place_though_the_first_calls_added_nothing():
    total, more = np.zeros(2, np.float32), np.zeros(2, np.float32)

    def add(x):
        alias = total
        alias += more
        return x * total

    jitted = warm(add, ONE)
    more[:] = 5
    assert first(jitted(ONE)) == total[0] == 5


@pytest.mark.parametrize("computed", [False, True])
def test_a_returned_array_is_never_stale(computed):
    a = np.ones(2, np.float32)
    function = (lambda x: (x, 2 * a)) if computed else (lambda x: (x * a, a))
    jitted = warm(function, ONE)
    a[:] = 5
    np.testing.assert_array_equal(jitted(ONE)[1], function(ONE)[1])


@pytest.mark.parametrize("use", ["split", "repeat", "pad", "unpacked", "in a tuple"])
def test_an_array_that_decides_a_shape_is_never_stale(use):
    n, x = np.array([1]), cw.ones(3)
    function = {
        "split": lambda x: cw.split(x, n),
        "repeat": lambda x: [cw.repeat(x, n)],
        "pad": lambda x: [cw.pad(x, n, "edge")],
        "unpacked": lambda x: [cw.eye(*n)],
        "in a tuple": lambda x: [cw.ones((*n, 3))],
    }[use]
    jitted = warm(function, x)
    n[0] = 2
    assert jitted(x)[0].shape == function(x)[0].shape


def test_an_array_is_converted_as_in_the_plain_call():
    counts, short, v = np.array([1.0]), np.int16([3]), cw.Variable([0])
    jitted = warm(lambda: v.assign(counts) * cw.tensor(short, "float32"))
    assert jitted().item() == 3
    counts[0] = 1.5
    with pytest.raises(TypeError, match="int64 cannot hold"):
        jitted()


def test_a_dataclass_of_tensors_is_data():
    jitted, plans = cw.jit(lambda batch: Slotted(batch.scale * 2)), set()
    for value in range(8):
        assert first(jitted(Slotted(ONE * value)).scale) == 2 * value
        plans.add(jitted.plan)
    assert len(plans) == 1


def test_switching_modes_inside_is_replayed():
    net, recordings = layers.Sequential(layers.Dropout(1.0)).eval(), Recordings()
    jitted = cw.jit(lambda x: (recordings.tick(), net.train()(x))[1])
    for _ in range(15):
        assert first(jitted(ONE)) == 0 and net[0].training
        net.eval()
    assert len(recordings) == 4


def test_an_object_as_argument():
    cfg = Slotted()
    jitted = warm(lambda x, cfg: x * cfg.scale, ONE, cfg)
    cfg.scale = 5.0
    assert [first(jitted(ONE, each)) for each in (cfg, Slotted(7.0))] == [5, 7]


def test_layer_attributes_select_plans_without_recording_again():
    net, recordings = layers.Sequential(layers.Dropout(1.0)), Recordings()
    jitted = cw.jit(lambda x: (recordings.tick(), net(x))[1])
    for _ in range(15):
        assert [(net.train(mode), first(jitted(ONE)))[1] for mode in (True, False)] == [0, 1]
    assert len(recordings) == 8
    net.append(layers.Activation(cw.ActivationMode.TANH))
    assert first(jitted(ONE)) == pytest.approx(np.tanh(1))


def test_effects_in_python_happen_at_every_call():
    seen = []

    @cw.jit
    def late_start(x):
        seen.append(None)
        return x * (len(seen) > 6)

    with pytest.warns(UserWarning, match="since seen keeps changing"):
        assert [first(late_start(ONE)) for _ in range(8)] == [0] * 6 + [1] * 2


def test_gradients_cross_the_boundary_both_ways():
    w = cw.Variable(3.0)
    accumulate = cw.jit(lambda x: (w * x).backward())
    consume = cw.jit(lambda: w.take_grad())
    for _ in range(3):
        (w * w).backward()
        for value in (1.0, 10.0):
            accumulate(cw.tensor(value))
        assert w.grad.item() == consume().item() == 17
        assert w.grad is None and consume() is None


def test_a_closed_over_view_of_a_variable_keeps_its_value():
    v = cw.Variable([1.0, 2.0])
    view = v.detach()[1:]
    jitted = warm(lambda: v.assign(v + view))
    assert jitted() is v and v.numpy().tolist() == [19, 20]


@pytest.mark.parametrize(
    ("hidden", "words"),
    [
        (lambda: np.random.rand(), "constant .* became constant"),
        (lambda: np.random.rand(2), "values of a NumPy array"),
        (lambda: time.perf_counter_ns() % 1_000_003, "a clock"),
    ],
)
def test_hidden_state_raises_at_the_second_call(hidden, words):
    jitted = cw.jit(lambda x: x * hidden())
    jitted(ONE)
    with pytest.raises(cw.StateError, match=words):
        jitted(ONE)


def test_what_cannot_be_replayed_raises():
    w, kept = cw.Variable(ONE), []
    for function, argument, words in [
        (lambda x: x if x.sum() > 0 else -x, ONE, "cannot be read while jit records"),
        (lambda x: w.numpy(), ONE, "cannot be read"),
        (lambda x: cw.Variable(1.0), ONE, "make it outside"),
        (lambda x: x.append(1), [ONE], "changed a list"),
        (lambda x: types.SimpleNamespace(y=x), ONE, "got SimpleNamespace"),
        (lambda x: x.sum().backward(), w * 2, "history outside"),
    ]:
        with pytest.raises(cw.Error, match=words):
            cw.jit(function)(argument)
    with pytest.raises(cw.StateError, match="keeps no history"):
        (cw.jit(lambda x: x * w)(ONE) + w).sum().backward()
    cw.jit(lambda x: kept.append(x * 2))(ONE)
    for use in (kept[0].numpy, lambda: kept[0] + 1, lambda: cw.jit(lambda x: x + kept[0])(ONE)):
        with pytest.raises(cw.StateError, match="kept from a call"):
            use()


def test_a_failed_recording_changes_nothing():
    v = cw.Variable(1.0)
    with pytest.raises(ZeroDivisionError):
        cw.jit(lambda: (v.assign(5.0), (v * v).backward(), 1 / 0))()
    assert (v.item(), v.grad) == (1, None)


def test_recompiles_warn_once_and_stay_bounded(cpu):
    jitted = cw.jit(lambda x, offset: x + offset)
    big = np.ones(1 << 18, np.float32)
    with pytest.warns(UserWarning, match="the argument offset keeps changing") as caught:
        assert [first(jitted(big, offset)) for offset in range(60)] == list(range(1, 61))
    assert len(caught) == 1 and cpu.memory_stats().in_use < 40 * big.nbytes
    del jitted
    gc.collect()
    assert cpu.memory_stats().in_use < big.nbytes


def test_a_plan_fuses_chains_and_reuses_memory():
    w = cw.Variable(np.eye(64, dtype=np.float32))

    @cw.jit
    def deep(x):
        for _ in range(10):
            x = cw.tanh(cw.relu(x @ w) * 2 + 1)
        return x

    deep(np.ones((4096, 64), np.float32))
    assert [step.split()[0] for step in deep.plan.steps] == ["matmul", "kernel"] * 10
    assert deep.plan.program.arena_size - deep.plan.program.workspace_size == 2 * 4096 * 64 * 4
    assert "20 steps" in str(deep.plan)
