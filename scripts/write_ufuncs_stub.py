"""Writes the stub through which type checkers and editors see the elementwise table's functions."""

import inspect
import textwrap
from pathlib import Path

from cudnnwrap.tensor.functions import ufuncs

STUB = Path(ufuncs.__file__).with_suffix(".pyi")
HEADER = """\
# Written by scripts/write_ufuncs_stub.py from cudnnwrap/ir/expr/table.py. Do not edit.

from numpy.typing import ArrayLike

from cudnnwrap.tensor.tensor import Tensor
"""


def definition(name: str) -> str:
    function = getattr(ufuncs, name)
    parameters = inspect.signature(function).parameters.values()
    arguments = ", ".join(f"{each.name}: {each.annotation}" for each in parameters)
    docstring = textwrap.indent(f'"""{function.__doc__}\n"""', "    ")
    return f"def {name}({arguments}, /) -> Tensor:\n{docstring}\n"


def stub_text() -> str:
    return "\n".join([HEADER, *map(definition, ufuncs.__all__)])


if __name__ == "__main__":
    STUB.write_text(stub_text(), encoding="utf-8")
