"""The forward call and the two backward calls, each with the schedule that defines it.

Only the product with the hidden state is in a time loop. All others take all steps at once. Half
types compute in float32, on a copy of the weights; a backend may multiply bfloat16 as it is.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.library.calls.call import CallSpec, Operands
from cudnnwrap.library.calls.places import Place, PlaceAllocator
from cudnnwrap.library.calls.rnn import kernels
from cudnnwrap.library.calls.rnn.descriptor import GATES, name_suffix
from cudnnwrap.library.calls.rnn.problem import RNNProblem
from cudnnwrap.library.calls.rnn.reserve import Reserve, Sweep
from cudnnwrap.library.calls.schedule import Constants, Places, ScheduleBuilder, ScheduledCall
from cudnnwrap.runtime.handover import Handover

_ORDER = (
    "run rnn_forward with training=True, rnn_backward_data and rnn_backward_weights in this "
    "order, once each, with the same rnn, x and lengths and on the same reserve"
)


@dataclass(frozen=True)
class RNNCall(ScheduledCall):
    problem: RNNProblem

    follows: ClassVar[str | None] = None
    """The call whose reserve it takes."""

    @property
    def handover(self) -> Handover | None:
        problem = self.problem
        return Handover(self.name, self.follows, problem, _ORDER) if problem.training else None

    @property
    def work(self) -> int:
        steps, batch, _ = self.problem.x.shape
        return steps * batch * self.problem.w.size

    @property
    def may_round_factors(self) -> bool:
        return self.problem.x.dtype is DataType.BFLOAT16

    @functools.cached_property
    def reserve(self) -> TensorDescriptor:
        """That of the schedules. A library may put its own in the operation's place."""
        Reserve(self.problem, arena := PlaceAllocator("reserve"))
        return dense((arena.nbytes,), DataType.UINT8)

    def _scratch(self, s: ScheduleBuilder, *shape: int) -> Place:
        return s.workspace.reserve(shape, self.problem.x.dtype.widened)

    def _widened(self, s: ScheduleBuilder, space: Place) -> Place:
        """A weight space, or room for its float32 copy."""
        return self._scratch(s, *space.shape) if space.layout.dtype.is_half else space

    def _weights(self, s: ScheduleBuilder) -> Place:
        if (weights := self._widened(s, s.places["w"])) is not s.places["w"]:
            s.copy(s.places["w"], weights)
        return weights

    def _parameters(self, space: Place, layer: int, direction: int) -> dict[str, Place]:
        """Those of one sweep, by names such as "weight_ih"."""
        suffix, dtype = name_suffix(layer, direction), space.layout.dtype
        return {
            name.removesuffix(suffix): Place(space.buffer, x.descriptor, space.offset + x.offset)
            for name, x in self.problem.rnn.parameters(dtype).items()
            if name.endswith(suffix)
        }

    def _by_gate(self, name: str, place: Place | None) -> dict[str, Place]:
        parts = place.split(len(GATES[self.problem.rnn.mode])) if place else []
        return {f"{name} {gate}": part for gate, part in enumerate(parts)}

    def _pass_on(
        self,
        s: ScheduleBuilder,
        terms: Sequence[Place],
        target: Place,
        active: Place | None = None,
        draw: Place | None = None,
    ) -> None:
        reads: Places = {f"term {number}": term for number, term in enumerate(terms)}
        reads = {**reads, "active": active, "draw": draw}
        dropout = self.problem.dropout if draw else 0.0
        s.kernel(kernels.pass_on, target.shape, reads, {"y": target}, dropout)


def _each_step(places: Places, reverse: bool) -> dict[str, Place]:
    return {name: place.each_item(reverse) for name, place in places.items() if place}


class RNNForward(RNNCall):
    name = "rnn_forward"

    @property
    def operands(self) -> Operands:
        problem = self.problem
        operands = {"x": problem.x, **problem.states("{}x"), "w": problem.w}
        if isinstance(problem.lengths, TensorDescriptor):
            operands["lengths"] = problem.lengths
        operands |= {"y": problem.y, **problem.states("{}y")}
        return operands | {"reserve": self.reserve} if problem.training else operands

    @property
    def outputs(self) -> int:
        return 1 + len(self.problem.states("{}y")) + self.problem.training

    def define(self, s: ScheduleBuilder) -> None:
        problem, places, directions = self.problem, s.places, self.problem.rnn.directions
        reserve = Reserve(problem, PlaceAllocator("reserve") if problem.training else s.workspace)
        weights, active = self._weights(s), reserve.active
        if active:
            self._mark_active(s, active)
        if reserve.inputs[0] != places["x"]:
            self._pass_on(s, [places["x"]], reserve.inputs[0], active)
        outputs = [*reserve.inputs[1:], places["y"]]
        for layer, (x, y, sweeps) in enumerate(zip(reserve.inputs, outputs, reserve.sweeps)):
            for direction, (sweep, part) in enumerate(zip(sweeps, y.split(directions))):
                number = layer * directions + direction
                states = {name: each for name, each in zip("hc", (sweep.h, sweep.c)) if each}
                for name, history in states.items():
                    s.copy(places[f"{name}x"].item(number), history.initial)
                w = self._parameters(weights, layer, direction)
                s.matmul(x.as_matrix(), w["weight_ih"].transpose(), sweep.gates.as_matrix())
                self._time_loop(s, sweep, w, active)
                for name, history in states.items():
                    s.copy(history.final, places[f"{name}y"].item(number))
                if sweep.draw:
                    writes = {"draw": sweep.draw, "state": s.random_state()}
                    s.kernel(kernels.take_draw, sweep.draw.shape, {}, writes)
                self._pass_on(s, [sweep.h.after], part, active, sweep.draw)

    def _mark_active(self, s: ScheduleBuilder, active: Place) -> None:
        if isinstance(numbers := self.problem.lengths, tuple):
            lengths = s.workspace.reserve((len(numbers),), DataType.INT32)
            s.call(Constants(numbers), lengths)
        else:
            lengths = s.places["lengths"]
        s.kernel(kernels.mark_active, active.shape, {"lengths": lengths}, {"active": active})

    def _time_loop(
        self, s: ScheduleBuilder, sweep: Sweep, w: dict[str, Place], active: Place | None
    ) -> None:
        rnn, (steps, batch, rows) = self.problem.rnn, sweep.gates.shape
        sequences = {
            **{"gates": sweep.gates, "from_h": sweep.from_h, "active": active},
            **{"h_before": sweep.h.before, "h": sweep.h.after, "unprojected": sweep.unprojected},
            **({"c_before": sweep.c.before, "c": sweep.c.after} if sweep.c else {}),
        }
        step = _each_step(sequences, sweep.h.reverse)
        from_h = step.get("from_h") or self._scratch(s, batch, rows)
        reads = {name: step.get(name) for name in ("active", "c_before")}
        reads |= self._by_gate("bias_ih", w.get("bias_ih"))
        reads |= self._by_gate("bias_hh", w.get("bias_hh"))
        writes = {"c": step.get("c")}
        writes |= self._by_gate("gates", step["gates"]) | self._by_gate("from_h", from_h)
        if rnn.proj_size:
            writes["unprojected"] = step["unprojected"]
        else:
            reads["h_before"], writes["h"] = step["h_before"], step["h"]
        with s.loop(steps):
            s.matmul(step["h_before"], w["weight_hh"].transpose(), from_h)
            settings = rnn.mode, self.problem.training
            s.kernel(kernels.cell_forward, (batch, rnn.hidden_size), reads, writes, *settings)
            if rnn.proj_size:
                s.matmul(step["unprojected"], w["weight_hr"].transpose(), step["h"])
            if rnn.proj_size and active:
                reads = {name: step[name] for name in ("active", "h_before")}
                s.kernel(kernels.projection_forward, step["h"].shape, reads, {"h": step["h"]})


class RNNBackwardData(RNNCall):
    name = "rnn_backward_data"
    follows = RNNForward.name
    reads_outputs = True

    @property
    def operands(self) -> Operands:
        problem = self.problem
        return {
            **{"y": problem.y, **problem.states("{}x"), "w": problem.w},
            **{"dy": problem.y, **problem.states("d{}y")},
            **{"dx": problem.x, **problem.states("d{}x"), "reserve": self.reserve},
        }

    @property
    def outputs(self) -> int:
        return 2 + len(self.problem.states("d{}x"))

    def define(self, s: ScheduleBuilder) -> None:
        rnn, (steps, batch, _) = self.problem.rnn, self.problem.x.shape
        reserve, weights = Reserve(self.problem, PlaceAllocator("reserve")), self._weights(s)
        shared_dy = self._scratch(s, steps, batch, rnn.state_size)
        terms = [s.places["dy"]]  # of the gradient of a layer's output
        for layer in reversed(range(rnn.num_layers)):
            of_input = []
            for direction, sweep in enumerate(reserve.sweeps[layer]):
                w, dy = self._parameters(weights, layer, direction), sweep.dh or shared_dy
                parts = [term.split(rnn.directions)[direction] for term in terms]
                self._pass_on(s, parts, dy, reserve.active, sweep.draw)
                self._time_loop(s, sweep, w, reserve.active, dy, layer * rnn.directions + direction)
                of_input.append(self._scratch(s, *reserve.inputs[layer].shape))
                s.matmul(sweep.gates.as_matrix(), w["weight_ih"], of_input[-1].as_matrix())
            terms = of_input
        self._pass_on(s, terms, s.places["dx"], reserve.active)

    def _time_loop(
        self,
        s: ScheduleBuilder,
        sweep: Sweep,
        w: dict[str, Place],
        active: Place | None,
        dy: Place,
        number: int,
    ) -> None:
        """The hidden state's gradient has three terms, which the kernels know as "dh 0" to "dh 2".

        They come from the output, through the next step's product, and past that product.
        """
        rnn, (steps, batch, _), places = self.problem.rnn, sweep.gates.shape, s.places
        sequences = {
            **{"gates": sweep.gates, "from_h": sweep.from_h, "active": active, "dy": dy},
            **({"c_before": sweep.c.before, "c": sweep.c.after} if sweep.c else {}),
            "h_before": sweep.h.before if sweep.from_h else None,
        }
        step = _each_step(sequences, not sweep.h.reverse)
        through, past = (self._scratch(s, batch, rnn.state_size) for _ in range(2))
        dh = {"dh 0": step["dy"], "dh 1": through, "dh 2": past}
        start = {"dh 1": through, "dh 2": past}
        s.kernel(kernels.start_backward, past.shape, {"dhy": places["dhy"].item(number)}, start)
        dc = self._scratch(s, batch, rnn.hidden_size) if sweep.c else None
        if dc:
            s.copy(places["dcy"].item(number), dc)
        reads = {name: step.get(name) for name in ("active", "h_before", "c_before", "c")}
        writes = self._by_gate("gates", step["gates"]) | self._by_gate("from_h", step.get("from_h"))
        with s.loop(steps):
            if rnn.proj_size:
                s.kernel(kernels.projection_backward, past.shape, {"active": reads["active"]}, dh)
                dh = {"dh 0": self._scratch(s, batch, rnn.hidden_size)}
                s.matmul(step["dy"], w["weight_hr"], dh["dh 0"])
            shape = batch, rnn.hidden_size
            s.kernel(kernels.cell_backward, shape, reads, {**writes, **dh, "dc": dc}, rnn.mode)
            s.matmul(step.get("from_h") or step["gates"], w["weight_hh"], through)
        self._pass_on(s, [through, past], places["dhx"].item(number))
        if dc:
            s.copy(dc, places["dcx"].item(number))


class RNNBackwardWeights(RNNCall):
    name = "rnn_backward_weights"
    follows = RNNBackwardData.name
    outputs = 2
    reads_outputs = True

    @property
    def operands(self) -> Operands:
        problem = self.problem
        inputs = {"x": problem.x, "hx": problem.states("{}x")["hx"], "y": problem.y}
        return inputs | {"dw": problem.w, "reserve": self.reserve}

    def define(self, s: ScheduleBuilder) -> None:
        reserve = Reserve(self.problem, PlaceAllocator("reserve"))
        space = self._widened(s, s.places["dw"])
        for layer, (x, sweeps) in enumerate(zip(reserve.inputs, reserve.sweeps)):
            for direction, sweep in enumerate(sweeps):
                dw = self._parameters(space, layer, direction)
                products = {
                    "ih": (sweep.gates, x),
                    "hh": (sweep.from_h or sweep.gates, sweep.h.before),
                    "hr": (sweep.dh, sweep.unprojected),
                }
                for side, (gradient, factor) in products.items():
                    if not (gradient and factor):
                        continue
                    rows, bias = gradient.as_matrix(), dw.get(f"bias_{side}")
                    s.matmul(rows.transpose(), factor.as_matrix(), dw[f"weight_{side}"])
                    if bias and side == "hh" and not sweep.from_h:
                        s.copy(dw["bias_ih"], bias)
                    elif bias:
                        s.kernel(kernels.sum_rows, rows.shape, {"x": rows}, {"y": bias})
        if space is not s.places["dw"]:
            s.copy(space, s.places["dw"])


@dataclass(frozen=True)
class RNNBackward(CallSpec):
    """Both backward calls, on a copy of the reserve."""

    problem: RNNProblem
    weight_gradient: bool

    name = "rnn_backward"
    default_beta = None

    @property
    def operands(self) -> Operands:
        problem, forward = self.problem, RNNForward(self.problem)
        operands = dict(list(forward.operands.items())[: -forward.outputs])
        operands |= {"y": problem.y, "dy": problem.y, **problem.states("d{}y")}
        operands |= {"reserve": forward.reserve, "dx": problem.x, **problem.states("d{}x")}
        return operands | {"dw": problem.w} if self.weight_gradient else operands

    @property
    def outputs(self) -> int:
        return 1 + len(self.problem.states("d{}x")) + self.weight_gradient
