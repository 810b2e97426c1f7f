"""A jitted call gives what the plain call gives, or raises."""

import collections
import dataclasses
import functools
import gc
import itertools
import operator
import random
import re
import sys
import types
import warnings

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from cudnnwrap.tensor.jit.guards import allowed
from cudnnwrap.tensor.jit.guards.observer import Observer

pytestmark = pytest.mark.usefixtures("cpu")

ONE = np.ones(2, np.float32)


def warm(function, *arguments):
    """Jit `function`, and call it until it is replayed or has warned."""
    jitted = cw.jit(function)
    for _ in range(3):
        jitted(*arguments)
    return jitted


def first(tensor):
    return tensor.numpy().flat[0]


def test_nested_arguments_and_results():
    @cw.jit
    def mix(batch, *, power):
        return {"y": Pair(batch["x"][0] ** power, [batch["x"][1], None]), "n": power}

    for value in (2.0, 3.0):
        result = mix({"x": (ONE * value, cw.tensor(ONE))}, power=3)
        assert (first(result["y"].left), first(result["y"].right[0])) == (value**3, 1)
        assert result["n"] == 3 and result["y"].right[1] is None


def test_python_runs_once_and_with_check_at_every_call(python_runs, monkeypatch):
    jitted = cw.jit(lambda x: x + 1)
    assert len({(jitted(ONE), jitted.plan)[1] for _ in range(20)}) == len(python_runs) == 1

    monkeypatch.setattr(Observer, "give_up", lambda *_: None)  # as if the guards had a hole
    draws = iter([1.0, 1.0, 2.0])
    checked = cw.jit(check=True)(lambda x: x * next(draws))
    assert [first(checked(ONE)) for _ in range(2)] == [1, 1]
    with pytest.raises(cw.StateError, match="a Python number changed"):
        checked(ONE)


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


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


Pair = collections.namedtuple("Pair", "left right")
PLACES = {
    "argument": (lambda k: k, lambda k: k),
    "list": (lambda k: [[k]], lambda x: x[0][0]),
    "named tuple": (lambda k: Pair(0, k), lambda x: x.right),
    "value of a dict": (lambda k: {"k": k}, lambda x: x["k"]),
    "key of a dict": (lambda k: {k: 0}, min),
    "within a key": (lambda k: {(k,): 0}, lambda x: min(x)[0]),
    "set": (lambda k: {k}, min),
    "frozen set": (lambda k: frozenset([k]), min),
    "dataclass": (Frozen, lambda x: x.value),
    "slice": (slice, lambda x: x.stop),
}


@pytest.mark.parametrize("place", PLACES)
def test_equal_values_are_not_the_same(place):
    put, get = PLACES[place]

    def function(x, holder):
        return x * get(holder), 1 / (x.astype("float32") * get(holder)), repr(get(holder))

    jitted, x = cw.jit(function), cw.tensor([1])
    for k in (2, 2.0, np.float32(2), 1, True, 0.0, -0.0, 2):
        ours, plain = (each(x, put(k)) for each in (jitted, function))
        assert ours[0].dtype is plain[0].dtype
        assert (ours[1].item(), ours[2]) == (plain[1].item(), repr(k))


def test_the_order_of_keywords_and_keys_counts():
    jitted = cw.jit(lambda **named: next(iter(named.values())) * len(next(iter(named))))
    assert [first(jitted(**dict.fromkeys(names, ONE))) for names in ("ab", ["cc", "a"])] == [1, 2]
    jitted = cw.jit(lambda named: cw.stack([*named.values()])[0])
    orders = {"a": ONE, "b": 2 * ONE}, {"b": 2 * ONE, "a": ONE}
    assert [first(jitted(x)) for x in orders] == [1, 2]


def test_arguments_are_told_apart_by_identity_as_in_the_plain_call():
    a, b = cw.ones(2), cw.ones(2)
    by_tensor, by_id = {a: 2}, {id(a): 2}
    for function in (lambda x, y: x * (1 + (x is y)), lambda x, y: x * (1 + (x is a))):
        jitted = cw.jit(function)
        assert [first(jitted(x, a)) for x in (a, b, a, b)] == [2, 1, 2, 1]
    jitted = cw.jit(lambda x: x * by_tensor.get(x, 1))
    assert [first(jitted(x)) for x in (b, a, b)] == [1, 2, 1]
    jitted = cw.jit(lambda x: x * by_id.get(id(x), 1))
    with pytest.warns(UserWarning, match="uses id"):
        assert [first(jitted(x)) for x in (a, b, a)] == [2, 1, 2]
    with pytest.raises(cw.StateError, match="cannot tell its tensor arguments"):
        cw.jit(lambda x: x * by_id.setdefault(id(x), 1))(a)


def test_a_list_in_a_directly_jitted_partial():
    scales = [2.0]
    jitted = warm(functools.partial(operator.mul, scales), cw.ones(1))
    scales[0] = 3.0
    assert first(jitted(cw.ones(1))) == 3


def test_a_closed_over_array_is_an_input(python_runs):
    array = np.zeros(2, np.float32)

    def add(x):
        return (x + array).max() * len(array) / 2

    jitted, plans = cw.jit(add), set()
    for value in range(30):
        array[:] = value
        assert first(jitted(ONE)) == value + 1
        plans.add(jitted.plan)
    assert len(plans) == len(python_runs) == 1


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


def test_switching_modes_inside_is_replayed(python_runs):
    net = layers.Sequential(layers.Dropout(1.0)).eval()
    jitted = cw.jit(lambda x: net.train()(x))
    for _ in range(15):
        assert first(jitted(ONE)) == 0 and net[0].training
        net.eval()
    assert len(python_runs) == 1


def test_an_object_as_argument():
    cfg = Slotted()
    jitted = warm(lambda x, cfg: x * cfg.scale, ONE, cfg)
    cfg.scale = 5.0
    assert [first(jitted(ONE, each)) for each in (cfg, Slotted(7.0))] == [5, 7]


def test_layer_attributes_select_plans_without_tracing_again(python_runs):
    jitted = cw.jit(net := layers.Sequential(layers.Dropout(1.0)))
    for _ in range(15):
        assert [(net.train(mode), first(jitted(ONE)))[1] for mode in (True, False)] == [0, 1]
    assert len(python_runs) == 2
    net.append(layers.Activation(cw.ActivationMode.TANH))
    assert first(jitted(ONE)) == pytest.approx(np.tanh(1))


def test_effects_in_python_happen_at_every_call(capsys):
    seen = []

    @cw.jit
    def late_start(x):
        seen.append(None)
        return x * (len(seen) > 6)

    with pytest.warns(UserWarning, match=r"since it changes seen \(used at .*test_jit.py:\d+"):
        assert [first(late_start(ONE)) for _ in range(8)] == [0] * 6 + [1] * 2
    with pytest.warns(UserWarning, match="uses print"):
        warm(lambda x: print("step") or x, ONE)
    assert capsys.readouterr().out == "step\n" * 3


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
    assert jitted() is v and v.numpy().tolist() == [9, 10]


def test_the_warning_and_the_plan_name_the_line():
    def noisy(x):
        y = x + 1
        return y * random.random()

    cause = f"{__file__}:{noisy.__code__.co_firstlineno + 2} uses random.random"
    with pytest.warns(UserWarning, match=re.escape(cause)) as caught:
        jitted = warm(noisy, ONE)
    assert [each.filename for each in caught] == [__file__] and cause in str(jitted.plan)


@pytest.mark.filterwarnings("ignore:jit runs the Python")
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("int32", marks=pytest.mark.long)])
def test_values_that_change_become_inputs(h, dtype):
    def function(x, rng, tensors):
        number, array = rng.random() * 1e-3 + 1, np.float32([rng.random(), 7])
        return x * number + 3, x + rng.randrange(9), x * array, x - next(tensors)

    tensors, x = [cw.tensor([n, 1], dtype) for n in range(12)], cw.tensor([3, 100], dtype)
    ours, plain = ((random.Random(0), iter(tensors)) for _ in range(2))
    jitted, plans = cw.jit(function), []
    for _ in tensors:
        for y, expected in zip(jitted(x, *ours), function(x, *plain), strict=True):
            assert (y.dtype, y.tolist()) == (expected.dtype, expected.tolist())
        plans.append(jitted.plan)
    assert len(set(plans)) == 2


def test_a_graph_that_never_repeats_ends_in_plain_calls(monkeypatch):
    monkeypatch.setattr(sys.modules[cw.jit.__module__], "_COMPILATIONS_BEFORE_PLAIN_CALLS", 3)
    counts, x, plans = itertools.count(1), cw.arange(3), set()
    jitted = cw.jit(lambda x: sum([x] * next(counts)))
    with pytest.warns(UserWarning, match="uses counts"):
        for count in range(1, 15):
            assert jitted(x).tolist() == [0, count, 2 * count]
            plans.add(jitted.plan)
    assert len(plans - {None}) <= 4


def test_a_setting_that_stops_changing_is_replayed_again(python_runs):
    config = {"scale": 0}
    jitted = cw.jit(lambda x: x * config["scale"])
    with pytest.warns(UserWarning, match=r"config\['scale'\] \(used at .*\) keeps changing"):
        for call in range(100):
            config["scale"] = min(call, 20)
            assert first(jitted(ONE)) == min(call, 20)
    assert len(python_runs) < 42 and "every call" not in str(jitted.plan)


class Skipping(layers.Layer):
    def __init__(self):
        self.runs = cw.Variable(0, requires_grad=False)

    def forward(self, x):
        if random.random() < 0.05:
            return x
        self.runs += 1
        return cw.tanh(x)


def test_a_layer_that_skips_itself_under_fit(h):
    net = layers.Sequential(layers.Flatten(), layers.Linear(1, 2), skipping := Skipping())
    data = layers.data.Dataset(np.ones((40, 1, 1, 1), np.uint8), np.arange(40) % 2)
    random.seed(3)
    expected = sum(random.random() >= 0.05 for _ in range(40))
    random.seed(3)
    with pytest.warns(UserWarning, match="uses random.random"):
        layers.fit(net, layers.SGD(net.parameters()), data, batch_size=1, progress=False)
    assert skipping.runs.item() == expected < 40


def test_an_unknown_python_runs_at_every_call(monkeypatch, python_runs):
    monkeypatch.setattr(allowed, "NEWEST_PYTHON", (3, 10))
    with pytest.warns(UserWarning, match="bytecode is unknown"):
        assert first(warm(lambda x: x + 1, ONE)(ONE)) == 2
    assert len(python_runs) == 4


def test_catching_the_refusal_to_read_does_not_hide_it():
    def lenient(x):
        try:
            return x / x.max().item()
        except RuntimeError:
            return x

    for run in cw.jit(lenient), cw.jit(lenient).compile:
        with pytest.raises(cw.StateError, match="cannot be read"):
            run(ONE)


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


def test_a_failed_trace_changes_nothing():
    v = cw.Variable(1.0)
    with pytest.raises(ZeroDivisionError):
        cw.jit(lambda: (v.assign(5.0), (v * v).backward(), 1 / 0))()
    assert (v.item(), v.grad) == (1, None)


def test_recompiles_warn_once_and_stay_bounded(cpu):
    jitted = cw.jit(lambda x, offset: x + offset)
    big = np.ones(1 << 18, np.float32)
    with pytest.warns(UserWarning, match="the argument offset keeps changing") as caught:
        assert [first(jitted(big, offset)) for offset in range(60)] == list(range(1, 61))
    assert len(caught) == 1 and cpu.memory_stats().in_use < 6 * big.nbytes
    jitted = cw.jit(lambda x: x + 1)
    with (
        cw.defaults(compiler=lambda *graph: cw.Compiler()(*graph)),  # which has no templates
        pytest.warns(UserWarning, match="compiles .* since the argument x keeps") as caught,
    ):
        assert [first(jitted(big[start:])) for start in range(12)] == [2] * 12
    assert len(caught) == 1 and cpu.memory_stats().in_use < 6 * big.nbytes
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
    fused = ["matmul: at_least multiply add tanh, packed"]
    apart = ["matmul", "kernel [4096, 64]: at_least multiply add tanh"]
    steps = (fused if cw.current_handler().cudnn.fused_products else apart) * 10
    assert deep.plan.steps == steps
    arena = deep.plan.program.arena
    assert arena.size - arena.workspaces[0][1] == 2 * 4096 * 64 * 4
    assert f"{len(steps)} steps" in str(deep.plan)
