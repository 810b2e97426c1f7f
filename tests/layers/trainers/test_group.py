"""Parameter groups and their settings."""

import layers
from tests.both_ways import both_ways
from tests.layers.trainers.common import variable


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


def test_dir_of_a_group_shows_no_internals(cpu):
    group = layers.SGD([variable(1)]).param_groups[0]
    assert [name for name in dir(group) if not name.startswith("__")] == ["keys"]
