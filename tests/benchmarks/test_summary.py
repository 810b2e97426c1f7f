"""The means and the targets, on made-up measurements."""

from benchmarks.summary import OURS, Outcome, summary
from benchmarks.table import Measurement


def side(seconds, loss=1.0, cold=1.0, megabytes=100, lower_bound=None):
    return Measurement([cold], [loss], [seconds], megabytes * 10**6, lower_bound)


def test_the_best_peer_is_the_fastest_that_reaches_our_losses():
    sides = {OURS: side(1), "cudnnwrap plain": side(1.1), "JAX jit": side(2, loss=2.0)}
    assert Outcome.of("cnn", "float32", sides) is None
    outcome = Outcome.of("cnn", "float32", sides | {"PyTorch eager": side(3), "OpenVINO": side(4)})
    assert (outcome.best_peer, outcome.ratio) == ("PyTorch eager", 3)


def test_a_workload_near_its_lower_bound_has_met_its_minimum():
    def text(lower_bound):
        slow = {OURS: side(1, lower_bound=lower_bound), "JAX jit": side(1)}
        fast = {OURS: side(1, megabytes=200), "torch.compile": side(9, cold=3)}
        outcomes = [Outcome.of("mlp", "float32", slow), Outcome.of("vgg", "float32", fast)]
        return "\n".join(summary(outcomes, has_targets=True))

    assert "| 2 of 10 | 3.00 | 2, none below 1.2 | mlp | no |" in text(0.8)
    assert "| 2 of 10 | 3.00 | 2, none below 1.2 | none | yes |" in text(0.9)
    assert "than PyTorch: vgg, float32." in text(0.9) and "compile's: vgg, float32." in text(0.9)
