"""The public functions that are made from the elementwise table."""

import inspect

import pytest

import cudnnwrap as cw
from cudnnwrap.tensor.functions import ufuncs
from scripts import write_ufuncs_stub


def test_the_stub_is_up_to_date():
    written = write_ufuncs_stub.STUB.read_text(encoding="utf-8")
    assert written == write_ufuncs_stub.stub_text(), "run python scripts/write_ufuncs_stub.py"


def test_the_package_exports_each_one():
    assert set(ufuncs.__all__) <= set(cw.__all__), "add the new row to cudnnwrap/__init__.py"
    assert all(getattr(cw, name) is getattr(ufuncs, name) for name in ufuncs.__all__)


@pytest.mark.parametrize(
    ("function", "names"),
    [(cw.exp, ["x"]), (cw.add, ["x1", "x2"]), (cw.where, ["condition", "x", "y"])],
)
def test_arguments_have_numpys_names_and_are_counted(function, names):
    assert list(inspect.signature(function).parameters) == names
    for count in len(names) - 1, len(names) + 1:
        with pytest.raises(cw.ArgumentTypeError, match=f"takes {len(names)} operand"):
            function(*[1.0] * count)
