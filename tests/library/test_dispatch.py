"""A new call is one class, and a backend may give it implementations by its type."""

from dataclasses import dataclass

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.library.calls.call import CallSpec, CallWithLoops, TunableCall
from cudnnwrap.library.compound import CallOperation
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.handle import Handle
from cudnnwrap.library.request import AlgorithmRequest
from tests.reference import run

SHORT, LONG = cw.TensorDescriptor((3,)), cw.TensorDescriptor((300,))


@dataclass(frozen=True)
class Powers(CallWithLoops):
    x: cw.TensorDescriptor

    name = "powers"
    outputs = 2

    @property
    def operands(self):
        return dict.fromkeys(("x", "square", "cube"), self.x)

    def define(self, loops):
        loop = loops.over(self.x)
        x = loop.load("x")
        loop.result("square", x * x)
        loop.result("cube", x * x * x)


class Namesake(Powers):
    """It has the name and the fields of its base, and is another call."""


@dataclass(frozen=True)
class Searched(TunableCall):
    name = "searched"
    summary = "nothing"

    @property
    def operands(self):
        return {"y": SHORT}


class Named(CallOperation):
    def __init__(self, handle, call, method, workspace_size=0):
        super().__init__(handle._runtime, call)
        self.method, self.workspace_size = method, workspace_size

    def task(self, buffers, workspace, alpha, beta):
        return lambda stream: None


class General(Handle):
    @implements(Powers)
    def _long_ones(self, call):
        if call.x == LONG:
            yield Named(self, call, "general")

    @implements(Searched)
    def _algorithms(self, call):
        yield Named(self, call, "fast", workspace_size=1024)
        yield Named(self, call, "lean")


class Special(General):
    @implements(Namesake)
    def _namesake(self, call):
        yield Named(self, call, "special")


def handle(kind, h):
    return kind(h._runtime, h.kernels.loop)


def test_a_call_with_two_outputs_runs_on_its_loops(h):
    operation = h.cudnn._prepare(Powers(SHORT))
    square, cube = run(h, operation, np.array([1, 2, 3]), alpha=2)
    assert (square.tolist(), cube.tolist()) == ([2, 8, 18], [2, 16, 54])
    assert operation.algorithm.name == "generated loops"
    assert h.cudnn._prepare(Powers(SHORT)) is operation


def test_the_most_derived_implementation_that_takes_a_call_is_used(cpu):
    general, special = handle(General, cpu), handle(Special, cpu)
    assert special._prepare(Powers(LONG)).method == "general"
    assert special._prepare(Powers(SHORT)).method == "generated loops"
    assert special._prepare(Namesake(LONG)).method == "special"
    assert general._prepare(Namesake(LONG)).method == "general"


def test_a_call_with_no_implementation_is_refused(cpu):
    class Unknown(CallSpec):
        name, operands = "unknown", None

    with pytest.raises(cw.DeviceError, match="no implementation of unknown"):
        cpu.cudnn._prepare(Unknown())


def test_any_tunable_call_lists_its_algorithms_and_follows_a_request(cpu):
    def prepare(*request):
        return handle(General, cpu)._prepare(Searched().with_request(AlgorithmRequest(*request)))

    assert [each.name for each in prepare().algorithms()] == ["fast", "lean"]
    assert [prepare(*each).method for each in [(), ("lean",), (None, 0)]] == [
        "fast",
        "lean",
        "lean",
    ]
    with pytest.raises(cw.ArgumentError, match="no algorithm 'fast' within 0 bytes"):
        prepare("fast", 0)


def test_dir_leaves_out_what_only_the_compiler_uses(cpu):
    assert {"bind", "operands"} <= set(dir(cpu.cublas.scal(SHORT)))
    assert not {"task", "runtime", "tuning_key"} & set(dir(cpu.cublas.scal(SHORT)))
    assert "update" in dir(cpu.kernels) and "loop" not in dir(cpu.kernels)
