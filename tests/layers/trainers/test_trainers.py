"""Trainers and schedules. tests/parity compares their numbers with PyTorch's."""

import inspect
import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cudnnwrap as cw
import layers
from tests.reference import sample


def plain(function):
    return function


both_ways = pytest.mark.parametrize("run", [plain, cw.jit], ids=["plain", "jitted"])


def variable(*values, dtype=np.float32):
    return cw.Variable(np.array(values, dtype))


def warm_cosine(trainer):
    phases = [layers.LinearLR(trainer, total_iters=2), layers.CosineAnnealingLR(trainer, 5)]
    return layers.SequentialLR(trainer, phases, [2])


SETUPS = {
    "SGD": ({"momentum": 0.9, "dampening": 0.1, "l1_decay": 0.1, "clip_value": 0.1}, warm_cosine),
    "ADAM": ({"amsgrad": True, "loss_scaling": True}, lambda t: layers.OneCycleLR(t, 0.1, 6)),
    "ADAMW": ({"accumulate": 2, "clip_norm": 0.1}, layers.LinearLR),
    "ADAGRAD": ({"lr_decay": 0.1, "project": layers.MaxNorm(0.5)}, lambda t: layers.StepLR(t, 2)),
    "ADADELTA": ({"weight_decay": 0.1}, lambda t: layers.CosineAnnealingLR(t, 4)),
}


class Run:
    def __init__(self, mode, wrap):
        cw.seed(0)
        self.net, (options, make_schedule) = layers.Linear(4, 3), SETUPS[mode]
        groups = [{"params": self.net.weight}, {"params": [self.net.bias], "lr": 0.02}]
        self.trainer = layers.trainer(cw.TrainMode[mode], groups, lr=0.1, **options)
        self.schedule = make_schedule(self.trainer)
        self.parts, self.step = (self.net, self.trainer, self.schedule), wrap(self.learn)

    def learn(self, x):
        self.trainer.backward(cw.cross_entropy(self.net(x), [0, 2]))
        self.trainer.step()
        self.schedule.step()

    def train(self, steps):
        for number in steps:
            self.step(sample((2, 4), np.float32, number))
        return {name: x.numpy() for part in self.parts for name, x in part.variables().items()}


@pytest.mark.parametrize("mode", SETUPS)
def test_jitted_and_resumed_runs_equal_the_plain_one(h, mode, tmp_path):
    with cw.Handler("cpu"):
        reference = Run(mode, plain)
        start, expected = reference.train([]), reference.train(range(6))
    jitted = Run(mode, cw.jit)
    jitted.net.load_state_dict({name: start[name] for name in ("weight", "bias")})
    jitted.train(range(3))
    layers.save(tmp_path / "half", *jitted.parts)
    unbroken, plan = jitted.train(range(3, 6)), jitted.step.plan
    assert (expected["weight"] != start["weight"]).all()
    for name, values in expected.items():
        np.testing.assert_allclose(unbroken[name], values, atol=1e-6, err_msg=name)

    jitted.trainer.lr = 0.7
    jitted.train([0])
    for each in (jitted, Run(mode, cw.jit)):
        layers.load(tmp_path / "half", *each.parts)
        np.testing.assert_equal(each.train(range(3, 6)), unbroken)
    assert jitted.step.plan is plan


def test_another_kinds_state_is_refused(cpu):
    w = variable(1)
    trainers = [layers.trainer(mode, [w]) for mode in cw.TrainMode]
    trainers += [layers.Adam([w], amsgrad=True), layers.SGD([w], momentum=0.5)]
    schedules = [layers.StepLR(trainers[0], 2), layers.LinearLR(trainers[0])]
    for one, other in (*itertools.permutations(trainers, 2), schedules):
        with pytest.raises(layers.StateMismatchError):
            one.load_state_dict(other.state_dict())


@both_ways
def test_settings_follow_changes_and_loads(cpu, run):
    w = variable(1)
    trainer = layers.SGD([w], lr=0.5)
    step, saved = run(lambda: (trainer.backward(w * 0), trainer.step())), trainer.state_dict()
    step()
    trainer.param_groups[0]["weight_decay"] = 1
    step()
    assert w.item() == 0.5
    trainer.load_state_dict(saved)
    step()
    assert (w.item(), trainer.param_groups[0]["weight_decay"]) == (0.5, 0)


def test_groups_keep_their_ratio(cpu):
    trainer = layers.SGD([{"params": [variable(1)]}, {"params": [variable(1)], "lr": 0.25}], lr=1)
    for rate in (2, 0, 4):
        trainer.lr = rate
        assert [group["lr"] for group in trainer.param_groups] == [rate, rate / 4]


def test_groups_and_rates_can_be_read_as_in_pytorch(cpu):
    trainer = layers.SGD([{"params": [variable(1)]}, {"params": [variable(1)], "lr": 4}], lr=1)
    (schedule := layers.StepLR(trainer, 1, 0.5)).step()
    group = trainer.param_groups[1]
    assert schedule.get_last_lr() == [0.5, 2] and dict(group)["lr"] == 2
    assert "momentum" in group and "betas" not in group


@both_ways
def test_decay_and_its_penalties(cpu, run):
    w, frozen = variable(2, -4, 0), variable(9)
    trainer = layers.SGD([w, frozen], lr=1, weight_decay=0.5, l1_decay=0.25)
    frozen.requires_grad = False
    l1, l2 = run(trainer.penalties)()
    w.grad = [0, 0, 0]
    run(trainer.step)()
    assert (l1.item(), l2.item(), w.numpy().tolist()) == (1.5, 5, [0.75, -1.75, 0])


@both_ways
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"clip_value": 3.5}, [3, -3.5]),
        ({"clip_norm": 1}, [0.6, -0.8]),
        ({"clip_norm": 9}, [3, -4]),
    ],
)
def test_clipping(cpu, run, options, expected):
    a, b = variable(0), variable(0)
    a.grad, b.grad = [-3], [4]
    run(layers.SGD([{"params": a}, {"params": b}], lr=1, **options).step)()
    assert [a.item(), b.item()] == pytest.approx(expected)


@both_ways
def test_max_norm(cpu, run):
    w, bias = variable([3, 4], [0.3, 0.4], [0, 0]), variable(7)
    w.grad, bias.grad = np.zeros((3, 2)), [0]
    run(layers.SGD([w, bias], project=layers.MaxNorm(1)).step)()
    np.testing.assert_allclose(w.numpy(), [[0.6, 0.8], [0.3, 0.4], [0, 0]], rtol=1e-6)
    assert bias.item() == 7


@both_ways
def test_accumulation_waits_and_skips_what_had_no_gradient(cpu, run):
    often, once = variable(0), variable(0)
    trainer, seen = layers.SGD([often, once], lr=1, momentum=0.5, accumulate=2), []
    step = run(trainer.step)
    for often.grad, once.grad in (([2], [6]), ([4], None), ([1], None), ([1], None)):
        step()
        seen.append((often.item(), once.item()))
    assert seen == [(0, 0), (-3, -3), (-3, -3), (-5.5, -3)]


@both_ways
def test_backward_reaches_only_its_own_parameters(cpu, run):
    own, other = variable(2), variable(3)
    trainer = layers.SGD([own])
    run(lambda: trainer.backward(own * other))()
    assert own.grad.item() == 3 and other.grad is None


@both_ways
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_loss_scaling_saves_small_gradients(h, run, dtype):
    def learn(**options):
        w = variable([1], dtype=dtype)
        trainer = layers.SGD([w], lr=2.0**26, **options)

        def step():
            with cw.autocast(cw.DataType.FLOAT16 if dtype is np.float32 else None):
                trainer.backward((w @ np.ones((1, 1), dtype)).astype(np.float32) * 2.0**-27)
            trainer.step()

        run(step)()
        return w.item()

    assert (learn(), learn(loss_scaling=False)) == (0.5, 1)


@both_ways
def test_scaled_and_plain_gradients_mix(cpu, run):
    w = variable(8, dtype=np.float16)
    trainer = layers.SGD([w], lr=1)
    run(lambda: ((w * 1).backward(), trainer.backward(w * 0.5), (w * 0.25).backward()))()
    assert w.grad.item() == 1.75
    run(trainer.step)()
    run(lambda: ((w * 1).backward(), trainer.step()))()
    assert w.item() == 5.25


@both_ways
@pytest.mark.parametrize("batches", [1, 2])
def test_an_overflow_skips_the_step(h, run, batches):
    w = variable([4, 4], dtype=np.float16)
    trainer = layers.AdamW([w], lr=0.5, accumulate=batches, project=lambda x: x - 1)
    backward, step = run(lambda: trainer.backward((w * 3).sum())), run(trainer.step)
    before = {name: x.numpy() for name, x in trainer.variables().items()}
    backward(), step()
    changed = {name for name, x in trainer.variables().items() if (x.numpy() != before[name]).any()}
    assert changed == {"loss_scale.scale", "loss_scale.skipped"} and (w.numpy() == 4).all()
    for _ in range(batches):
        backward(), step()
    assert w.numpy()[0] == pytest.approx([2.48] * 2, abs=0.002)
    assert (trainer.loss_scale.scale.item(), trainer.loss_scale.skipped.item()) == (2**14, 1)


def test_the_loss_scale_grows(cpu):
    w = variable(1)
    trainer, scales = layers.SGD([w], loss_scaling=True), []
    trainer.load_state_dict({"loss_scale.good_steps": 1998}, strict=False)
    for _ in range(3):
        trainer.backward(w * 1), trainer.step()
        scales.append(trainer.loss_scale.scale.item())
    assert scales == [2**15, 2**16, 2**16]


def test_a_warm_up_before_a_cosine_scales_every_group(cpu):
    trainer = layers.SGD([{"params": variable(1)}, {"params": variable(1), "lr": 6}], lr=3)
    schedule, rates = warm_cosine(trainer), []
    for _ in range(8):
        rates.append([group["lr"] for group in trainer.param_groups])
        schedule.step()
    expected = [1, 2, *(1.5 + 1.5 * np.cos(np.arange(6) * np.pi / 5))]
    np.testing.assert_allclose(rates, np.outer(expected, [1, 2]), atol=1e-12)


def stepped(trainer):
    trainer.backward(trainer.parameters[0].sum())
    trainer.step()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w, t: layers.SGD([w], nesterov=True), "needs a momentum"),
        (lambda w, t: layers.SGD([w], momentum=-1), "momentum must be"),
        (
            lambda w, t: layers.trainer(cw.TrainMode.ADAM, [w], momentum=0.9),
            "Adam takes lr, betas.*got momentum",
        ),
        (lambda w, t: layers.Adam([w], amsgrad="no"), "True or False"),
        (lambda w, t: layers.Adam([w], clip_norm=0), "clip_norm must be above 0"),
        (lambda w, t: layers.Adam([w], accumulate=0), "accumulate must be at least 1"),
        (lambda w, t: layers.Adam([w], project=3), "project must be a function"),
        (lambda w, t: stepped(layers.Adam([w], project=cw.sum)), r"of shape \(2,\)"),
        (lambda w, t: layers.Adam({w}), "no order"),
        (lambda w, t: layers.Adam([{"params": []}]), "one or more float Variables"),
        (lambda w, t: layers.Adam([{"params": [w]}, {"params": [w]}]), "groups 0 and 1 share"),
        (lambda w, t: layers.Adam([{"params": [w], "rate": 1}]), "it has params, rate"),
        (lambda w, t: setattr(t, "weight_decay", 1), "belongs to a group"),
        (lambda w, t: setattr(t.param_groups[0], "lr", 1), r"group\['lr'\]"),
        (lambda w, t: t.param_groups[0].__setitem__("amsgrad", True), "cannot change"),
        (lambda w, t: t.backward(w * 2), r"one real number.*\(2,\)"),
        (lambda w, t: layers.StepLR(t, 0), "step_size"),
        (lambda w, t: layers.LinearLR(t, 0), "start_factor"),
        (lambda w, t: layers.CosineAnnealingLR(w, 5), "takes a trainer"),
        (lambda w, t: layers.OneCycleLR(t, [1, 2], 5), "2 rates for 1 groups"),
        (lambda w, t: layers.SequentialLR(t, [layers.LinearLR(t)], [3]), "milestones"),
        (lambda w, t: layers.SequentialLR(t, [layers.LinearLR(layers.SGD([w]))], []), "this train"),
    ],
)
def test_mistakes_are_named(cpu, mistake, message):
    w = variable(1, 2)
    with pytest.raises(cw.Error, match=message):
        mistake(w, layers.Adam([w]))


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta"])
def test_each_trainer_shows_and_passes_on_the_shared_options(cpu, kind):
    def keywords(owner):
        parameters = inspect.signature(owner).parameters.values()
        return [x for x in parameters if x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD)]

    make = getattr(layers, kind)
    assert keywords(make) == keywords(layers.Trainer)
    of_group = {"maximize": True, "l1_decay": 0.5, "project": abs}
    of_trainer = {"clip_value": 2, "clip_norm": 3, "accumulate": 4, "loss_scaling": False}
    assert {x.name for x in keywords(make)} == {*of_group, *of_trainer}
    trainer = make([variable(1)], **of_group, **of_trainer)
    assert {name: trainer.param_groups[0][name] for name in of_group} == of_group
    assert {name: getattr(trainer, name) for name in of_trainer} == of_trainer
    with pytest.raises(TypeError, match="clipnorm"):
        make([variable(1)], clipnorm=1)


def test_the_gan_example(cpu, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gan.py"))
    example["main"](steps=2, batch_size=4, path=tmp_path / "gan.png")
    with Image.open(tmp_path / "gan.png") as picture:
        assert min(picture.size) >= 8 * 28 and np.asarray(picture).std() > 0
