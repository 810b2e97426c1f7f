"""The signature tables say what NVIDIA's headers say."""

import dataclasses
import importlib
import pkgutil
from ctypes import POINTER, Structure, c_double, c_float, c_int, c_size_t, c_uint, c_void_p
from enum import IntEnum

import pytest

from cudnnwrap.cuda import bindings
from tests import tools
from tests.cuda.bindings.headers import mismatches

_MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.iter_modules(bindings.__path__, f"{bindings.__name__}.")
]
TABLES = {m.__name__.rpartition(".")[2]: m.TABLE for m in _MODULES if hasattr(m, "TABLE")}


@pytest.fixture
def headers():
    tools.need_compiler()
    tools.need_cuda_wheels(headers=True)


@pytest.mark.parametrize("name", TABLES)
def test_a_table_matches_its_header(headers, name):
    assert mismatches(TABLES[name]) == []


def test_every_enum_and_struct_is_in_its_table():
    """What a table leaves out would escape the check."""
    for module in _MODULES:
        if table := getattr(module, "TABLE", None):
            classes = [c for c in vars(module).values() if isinstance(c, type)]
            own = {c for c in classes if c.__module__ == module.__name__}
            declared = {c for c in own if issubclass(c, IntEnum | Structure)}
            assert declared <= {*table.enums, *table.structs}


def test_wrong_signatures_are_caught(headers):
    calls = {
        "curandDestroyGenerator": (c_void_p, c_int),
        "curandGenerateUniform": (c_void_p, c_void_p),
        "curandSetStream": (c_void_p, c_size_t),
        "curandSetGeneratorOffset": (c_void_p, c_uint),
        "curandSetQuasiRandomGeneratorDimensions": (c_void_p, c_int),
        "curandGenerateNormal": (c_void_p, c_void_p, c_size_t, c_double, c_float),
        "curandGetVersion": (POINTER(c_size_t),),
    }
    queries = {"curandGenerateSeeds": (None, c_void_p)}
    assert mismatches(dataclasses.replace(TABLES["curand"], calls=calls, queries=queries)) == [
        "curandDestroyGenerator: argument count",
        "curandDestroyGenerator: argument 2",
        "curandGenerateUniform: argument count",
        "curandSetStream: argument 2",
        "curandSetGeneratorOffset: argument 2",
        "curandSetQuasiRandomGeneratorDimensions: argument 2",
        "curandGenerateNormal: argument 4",
        "curandGetVersion: argument 1",
        "curandGenerateSeeds: result",
    ]


def test_wrong_enums_are_caught(headers):
    enum = IntEnum("Generator", {"XORWOW": 101, "MTGP32": 140, "INVENTED": 7})
    table = dataclasses.replace(TABLES["curand"], enums={enum: "CURAND_RNG_PSEUDO_"})
    value, name = mismatches(table)
    assert value == "CURAND_RNG_PSEUDO_MTGP32: value"
    assert "CURAND_RNG_PSEUDO_INVENTED" in name


def test_a_wrong_struct_is_caught(headers):
    class Wrong(Structure):
        _fields_ = (("x", c_int), ("z", c_float))

    table = dataclasses.replace(TABLES["curand"], structs={Wrong: "float3"})
    assert mismatches(table) == ["float3: size", "float3.x: type", "float3.z: offset"]


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_tool_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", "")
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=r"g\+\+") as raised:
        tools.need_compiler()
    assert raised.type is outcome.Exception
