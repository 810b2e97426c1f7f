"""What `Plan.profile` returns: the times of a plan's steps, as a table or a Chrome trace."""

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cudnnwrap.base.errors import ArgumentError
from cudnnwrap.base.files import checked_target, replacing_file
from cudnnwrap.graph.ops.bounds_check import FAULT_FLAG
from cudnnwrap.graph.scope import distinct_labels
from cudnnwrap.graph.step import NO_LAYER, MemoryRef, Step

_MOST_LAYERS, _MOST_SHAPES, _WIDEST_STEP = 2, 2, 40
"""The table shortens what is longer, so that a row fits a wide terminal."""
_TRACE_HEADER = {"otherData": {"producer": "cudnnwrap"}}


class Timing(NamedTuple):
    """One item of `Plan.profile`.

    Args:
        step: the step's label, as in `Plan.steps`.
        seconds: its shortest time.
    """

    step: str
    seconds: float


class ProfileRow(NamedTuple):
    """All that is known of one step."""

    step: str
    seconds: float
    share: float
    """Of the time of all steps, from 0 to 1."""
    layers: list[str]
    """Those whose ops it computes. Fusion can put several in one step."""
    inputs: list[tuple[int, ...]]
    outputs: list[tuple[int, ...]]


class Profile(list[Timing]):
    """A `(step, seconds)` pair for each step of a plan. It prints as a table."""

    def __init__(self, steps: Sequence[Step] = (), seconds: Sequence[float] = ()) -> None:
        super().__init__(Timing(step.label, time) for step, time in zip(steps, seconds))
        self.total = sum(seconds)
        """In seconds."""
        label = distinct_labels(scope for step in steps for scope in step.scopes if scope)
        self.rows = [
            ProfileRow(
                *timing,
                self._share(timing.seconds),
                x.layers_by(label),
                _shapes(x.reads),
                _shapes(x.writes),
            )
            for x, timing in zip(steps, self)
        ]

    def _share(self, seconds: float) -> float:
        return seconds / self.total if self.total else 0.0

    def by_layer(self) -> dict[str, float]:
        """The seconds of each layer, most first. The layers of a step get equal parts of it."""
        totals: dict[str, float] = {}
        for row in self.rows:
            for name in (names := row.layers or [NO_LAYER]):
                totals[name] = totals.get(name, 0.0) + row.seconds / len(names)
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the steps in Chrome's trace format, end to end, each with its shortest time."""
        events, start = [], 0.0
        for row in self.rows:
            name = f"{_listed(row.layers, _MOST_LAYERS, ' + ')}: {row.step}"
            duration = row.seconds * 1e6
            event = {"name": name if row.layers else row.step, "ph": "X", "pid": 0, "tid": 0}
            events.append(event | {"ts": start, "dur": duration, "args": row._asdict()})
            start += duration
        target = trace_target(path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing_file(target) as file:
                file.write(json.dumps({**_TRACE_HEADER, "traceEvents": events}).encode())
        except OSError as error:
            raise ArgumentError(f"{path} cannot be written: {error.strerror}") from error

    def __repr__(self) -> str:
        steps = [("#", "Time", "Share", "Layer", "Step", "Shapes")]
        for number, row in enumerate(self.rows, 1):
            layers = _listed(row.layers, _MOST_LAYERS, " + ")
            label = (
                row.step if len(row.step) <= _WIDEST_STEP else f"{row.step[: _WIDEST_STEP - 3]}..."
            )
            shapes = " -> ".join(map(_main_shapes, (row.inputs, row.outputs)))
            steps.append((str(number), *self._figures(row.seconds), layers, label, shapes))
        steps.append(("", *self._figures(self.total), "Total", "", ""))
        by_layer = [("", *self._figures(time), name) for name, time in self.by_layer().items()]
        if not any(row.layers for row in self.rows):
            return _table(steps)
        return f"{_table(steps)}\n\n{_table([('', 'Time', 'Share', 'Layer'), *by_layer])}"

    def _figures(self, seconds: float) -> tuple[str, str]:
        return f"{seconds * 1e3:,.3f} ms", f"{self._share(seconds):.1%}"


def _shapes(operands: Iterable[MemoryRef]) -> list[tuple[int, ...]]:
    """Without the fault flag, which is none of the user's."""
    return [x.descriptor.shape for x in operands if x.descriptor is not FAULT_FLAG]


def _main_shapes(shapes: list[tuple[int, ...]]) -> str:
    """All of a few shapes, and of more the largest that differ."""
    if len(shapes) <= _MOST_SHAPES:
        return " ".join(map(str, shapes))
    largest = sorted(dict.fromkeys(shapes), key=math.prod, reverse=True)[:_MOST_SHAPES]
    return " ".join([*map(str, largest), "..."])


def _listed(items: Sequence[object], most: int, separator: str) -> str:
    more = [f"{len(items) - most} more"] if len(items) > most else []
    return separator.join([*map(str, items[:most]), *more])


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The first three columns hold numbers, and are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = (
        [*map(str.rjust, row[:3], widths), *map(str.ljust, row[3:], widths[3:])] for row in rows
    )
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def trace_target(path: str | os.PathLike[str]) -> Path:
    """The file to write a trace to. It raises if that is not writable, or is something else."""
    start = re.escape(json.dumps(_TRACE_HEADER)[:-1].encode())
    return checked_target(path, "a trace of a profile", start)
