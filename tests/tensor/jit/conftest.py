import pytest

from cudnnwrap.tensor.jit.function import Jitted


@pytest.fixture
def python_runs(monkeypatch):
    """The jitted function of each call that was not a replay. No guard sees this list."""
    runs, run_python = [], Jitted._run_python

    def counted(self, *arguments):
        runs.append(self)
        return run_python(self, *arguments)

    monkeypatch.setattr(Jitted, "_run_python", counted)
    return runs
