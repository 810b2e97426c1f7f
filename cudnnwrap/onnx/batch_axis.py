"""Frees the batch size: records a function at many sizes, and makes one graph that fits them all.

The graph is the translation at the largest size. Each constant that differs between the sizes is
replaced by its formula. At a few sizes an op takes a shortcut, such as leaving out a sum over one
element, and so translates to another graph. For those sizes it is enough that the function made the
same calls, with numbers that follow formulas too, and that the rules chose the same ONNX ops. A
difference that recurs at large sizes is no shortcut, and is refused.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NoReturn

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.onnx import formulas
from cudnnwrap.onnx.formulas import LEAST_SIZES, ArrayFormula, Formula, Polynomial
from cudnnwrap.onnx.graph import ExportError, OnnxConstant, OnnxGraph, Origin, Value
from cudnnwrap.onnx.recording import Outline, Recording
from cudnnwrap.onnx.translator import Translator

Extents = tuple[int | Polynomial, ...]
OutlineOf = Callable[[Recording], Outline]

_SIZES = 1, 2, 3, 4, 5, 6, 8, 11, 16, 33, 64, 1031
"""Small and large, even and odd. The largest is a prime that no other axis is likely to have."""
_SPARE_SIZES = 129, 257, 521
"""For a function that takes shortcuts at most of those, as `x[: len(x) // 10]` does."""
_HUGE = 10_007
"""One more, to find limits such as `x[:2048]`, unless the function's own arrays grow too large."""
_LARGEST_ARRAY = 1 << 20
_BYTES_AT_A_THRESHOLD = 64 << 20
_TINY = 2
"""Up to this size even the same steps can have other numbers, since a slice can lose its step."""
_MULTIPLES = 2, 3, 4, 5, 7
"""Of the example's size, for a function that takes too few of the other sizes."""
_LONGEST_PERIOD = 48
"""No more remainders are recorded. It is above each divisor that is guessed."""
_ALL_PERIODS = 1680
"""A multiple of the usual strides and divisors."""
_CALLED: OutlineOf = attrgetter("called")
_TRANSLATED: OutlineOf = attrgetter("translated")
_FIXED_SIZE = "pass batch_axis=None for a file that takes only the example's size"


def with_free_batch(
    example: Recording,
    record: Callable[[int], Recording],
    thresholds: Iterable[int],
    batched_input: int,
    axis: int,
) -> tuple[OnnxGraph, list[Extents]]:
    """The graph for any batch size, and the shapes of its outputs.

    Args:
        example: the recording at the example's size.
        record: makes one at another size.
        thresholds: sizes at or after which the function may do something else.
        batched_input, axis: the number of an input, and its axis that has the batch size.
    """
    largest, fit = _fitted(example, record, thresholds)
    builder = _FromBatchSize(largest.graph.inputs[batched_input], axis)
    reshapes = {id(x.inputs): x for x in largest.graph.walk() if x.op_type == "Reshape"}
    for number, formula in fit.constants.items():
        inputs, at = largest.constants[number]
        is_new_shape = id(inputs) in reshapes and at == 1
        inputs[at] = builder.array(formula, is_new_shape)
        if is_new_shape and len(formula.varying) > 1:  # or an extent of 0 would copy the input's
            reshapes[id(inputs)].attributes["allowzero"] = 1
    largest.graph.nodes[:0] = builder.t.nodes
    largest.graph.remove_dead_nodes()
    return largest.graph, fit.shapes


def _fitted(
    example: Recording, record: Callable[[int], Recording], thresholds: Iterable[int]
) -> tuple[Recording, "_Fit"]:
    """Records sizes until the formulas are certain. Returns the recording that they are for."""
    done, failed = _at_many_sizes(example, record)
    largest, spacing = done[max(done)], math.gcd(*done)
    for size in _SPARE_SIZES if len(_samples(done, largest)) < LEAST_SIZES else ():
        _try_size(spacing * -(-size // spacing), record, done, failed)
    fit, far = _Fit(done, largest), set[int]()
    wanted = {size for n in thresholds for size in (n, n + 1) if n <= fit.most}
    if fit.can_grow:
        wanted.add(_HUGE - _HUGE % spacing)
    while True:
        # A rounded formula is certain once each remainder has been seen, early and late.
        period = min(fit.divisor // math.gcd(fit.divisor, spacing), _LONGEST_PERIOD)
        if period > 1:
            wanted.update(spacing * n for n in range(1, period + _TINY + 1))
            far.update(spacing * (_SIZES[-1] // spacing + n) for n in range(1, period + 1))
        else:
            far.update(n + _ALL_PERIODS for n in fit.shortcuts if _TINY < n <= _SIZES[-1])
        new = (wanted | far) - {*done, *failed}
        for size in sorted(new):
            _try_size(size, record, done, failed)
        if new:
            fit = _Fit(done, largest)
        for size in sorted(far.intersection(fit.shortcuts)):
            _require_formulas([done[size], largest], _TRANSLATED)
        if not new:
            return largest, fit


class _Fit:
    """The formulas that make the graph of `largest` right at all sizes. It raises if none do."""

    def __init__(self, done: Mapping[int, Recording], largest: Recording) -> None:
        recordings = [done[size] for size in sorted(done)]
        samples, steps = _samples(done, largest), largest.translated.steps
        rest = [x for x in recordings if x not in samples]
        self.shortcuts = [x.size for x in rest if x.translated.steps != steps]
        """The sizes that translate to other ops."""
        if len(samples) < LEAST_SIZES:
            _require_formulas(recordings[-LEAST_SIZES - 1 :], _CALLED)
            _require_same_choices(rest[-1], largest)
            _require_formulas([rest[-1], largest], _TRANSLATED)
        self.constants = _require_formulas(samples, _TRANSLATED)
        unexplained = []
        for each in rest:
            try:
                self.constants = _require_formulas([each, *samples], _TRANSLATED)
                samples.insert(0, each)
            except ExportError:
                unexplained.append(each)
        of_calls = _require_formulas([*unexplained, *samples], _CALLED) if unexplained else {}
        for each in unexplained:
            _require_same_choices(each, largest)

        self.shapes: list[Extents] = []
        for column in zip(*(each.output_shapes for each in recordings)):
            shape = formulas.extents({each.size: x for each, x in zip(recordings, column)})
            if shape is None:
                _refuse("the result's shape follows no known formula of it")
            self.shapes.append(shape)
        arrays = [*self.constants.values(), *of_calls.values()]
        numbers = [largest.translated.numbers[at] for at in self.constants]
        is_small = all(x is None or x.nbytes <= _LARGEST_ARRAY for x in numbers)
        self.can_grow = is_small and not any(x.varying and x.first.itemsize < 4 for x in arrays)
        """Whether a far larger size would neither fill the memory, nor overflow a half type."""
        nbytes = max((x.nbytes for x in numbers if x is not None), default=1)
        self.most = max(
            largest.size * _BYTES_AT_A_THRESHOLD // max(nbytes, 1) * self.can_grow, _HUGE
        )
        """The largest threshold that is recorded, so that the function's own arrays fit."""
        parts = itertools.chain(*(x.parts for x in arrays), *self.shapes)
        self.divisor = math.lcm(*(x.divisor for x in parts if isinstance(x, Polynomial)))


def _samples(done: Mapping[int, Recording], largest: Recording) -> list[Recording]:
    """Those with the steps of `largest`, and no slice so short that it has lost a number."""

    def form(x: Recording) -> tuple[object, int]:
        return x.translated.steps, sum(number is None for number in x.called.numbers)

    wanted = form(largest)
    return [done[size] for size in sorted(done) if size > _TINY and form(done[size]) == wanted]


def _require_same_choices(other: Recording, largest: Recording) -> None:
    """A shortcut may leave an op out, but not change the op or the attributes that it becomes."""
    remaining = (choice for choice, _ in largest.choices)
    for choice, origin in other.choices:
        if choice not in remaining:
            _refuse(
                f"{origin} needs other ONNX ops or attributes for {other.size} than for "
                f"{largest.size} along the free axis"
            )


def _refuse(reason: str) -> NoReturn:
    raise ExportError(
        f"the batch size cannot be left free: {reason}; change that, or {_FIXED_SIZE}"
    )


def _at_many_sizes(
    example: Recording, record: Callable[[int], Recording]
) -> tuple[dict[int, Recording], dict[int, Exception]]:
    """By size, the recordings where the function takes it, and the errors where it does not."""
    done, failed = {example.size: example}, dict[int, Exception]()
    for size in _SIZES:
        _try_size(size, record, done, failed)
        # A loop over the samples would take long to record at the large sizes.
        last = [done[n] for n in sorted(done) if 1 < n <= size][-LEAST_SIZES:]
        if len({len(each.called.steps) for each in last}) == LEAST_SIZES:
            _require_formulas(last, _CALLED)
    for factor in _MULTIPLES if len(done) < 2 * LEAST_SIZES else ():
        _try_size(factor * example.size, record, done, failed)
    if sum(size > _TINY for size in done) < LEAST_SIZES:
        size = max(failed, key=lambda n: (n <= 2 * example.size, n))
        raise ExportError(
            f"the batch size cannot be left free, since a batch of {size} raises "
            f"{type(failed[size]).__name__}: {failed[size]}. Say with batch_axis which axis of "
            f"each input is the batch's, or {_FIXED_SIZE}"
        ) from failed[size]
    return done, failed


def _try_size(
    size: int,
    record: Callable[[int], Recording],
    done: dict[int, Recording],
    failed: dict[int, Exception],
) -> None:
    try:
        done[size] = done.get(size) or record(size)
    except ExportError:
        raise
    except Exception as error:  # the function has no result at this size for the file to match
        failed[size] = error


def _require_formulas(
    recordings: Sequence[Recording], outline_of: OutlineOf
) -> dict[int, ArrayFormula]:
    """By position, the formulas of the numbers that vary. Raises if anything else does."""
    outlines = {each.size: outline_of(each) for each in recordings}
    size, last = recordings[-1].size, outline_of(recordings[-1])
    for other_size, other in outlines.items():
        if other.steps != last.steps:
            at = next(n for n, (a, b) in enumerate(zip(other.steps, last.steps)) if a != b)
            origins = (str(each.step_origins[at]) for each in (other, last))
            _refuse(
                f"batches of {other_size} and {size} run different ops, first at "
                f"{' and '.join(dict.fromkeys(origins))}, as after an `if` or a loop on the batch "
                "size, or squeeze() without an axis"
            )
    found = {}
    for at, column in enumerate(zip(*(each.numbers for each in outlines.values()))):
        arrays = {n: x for n, x in zip(outlines, column) if x is not None}
        if not formulas.is_constant(arrays):
            found[at] = formulas.array_formula(arrays) or _no_formula(
                last.number_origins[at], arrays
            )
    return found


def _no_formula(origin: Origin, arrays: Mapping[int, Array]) -> NoReturn:
    sizes = sorted(arrays)
    shown = ", ".join(
        f"{np.array2string(arrays[n], threshold=6, precision=4)} for {n}"
        for n in dict.fromkeys([*sizes[:3], sizes[-1]])
    )
    shown = re.sub(r" +", " ", re.sub(r"-?922337203685477580[78]", "end", shown))  # of a Slice
    _refuse(f"{origin} has values that follow no known formula of the batch size: {shown}")


class _FromBatchSize:
    """Makes the nodes that compute formulas from the extent of one input."""

    def __init__(self, batched: Value, axis: int) -> None:
        self.t = t = Translator()
        self._size = t.node(t.op("Shape", batched, start=axis, end=axis + 1), (1,), DataType.INT64)
        self._vector_of = functools.cache(self._evaluated)

    def _evaluated(self, formula: Formula, dtype: DataType) -> Node:
        value: Node = formula(self._size)
        return value.astype(dtype)

    def _filled(self, array: Array, varying: Mapping[int, Formula]) -> Value:
        """The array, with the formulas' values in place of some elements."""
        if not varying:
            return OnnxConstant(array)
        dtype, flat = DataType.of(array.dtype), array.reshape(-1, 1)
        parts = [
            self._vector_of(varying[n], dtype) if n in varying else x for n, x in enumerate(flat)
        ]
        joined = self.t.op("Concat", *parts, axis=0) if parts[1:] else self.t.value(parts[0])
        return self.t.value(reshape(self.t.node(joined, (array.size,), dtype), array.shape))

    def array(self, formula: ArrayFormula, is_new_shape: bool) -> Value:
        t, first = self.t, formula.first.copy()
        axes = {at: n for at, n in enumerate(formula.shape) if isinstance(n, Polynomial)}
        if is_new_shape and len(formula.varying) == 1:  # `Reshape` infers one extent itself
            first[list(formula.varying)] = -1
            return OnnxConstant(first)
        value = self._filled(first, formula.varying)
        if not axes:
            return value
        if not formula.step:
            return t.op("Expand", value, self._filled(np.ones(first.ndim, np.int64), axes))
        ((axis, extent),) = axes.items()
        count = self._filled(np.array(0), {0: extent})
        line = t.op(
            "Cast", t.op("Range", np.array(0), count, np.array(1)), to=DataType.of(first.dtype)
        )
        line = t.op("Reshape", line, [-1] + [1] * (first.ndim - axis - 1))
        return t.op("Add", value, t.op("Mul", line, np.asarray(formula.step, first.dtype)))
