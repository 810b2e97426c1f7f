"""A case is a function that runs on the device, then on NumPy in float64, to be compared."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.selftest.comparison import Difference, compare, tolerance_of
from layers.state import Array

FLOATS = [cw.DataType.FLOAT16, cw.DataType.BFLOAT16, cw.DataType.FLOAT32, cw.DataType.FLOAT64]
TF32: Mapping[str, Any] = {"math": cw.MathType.TF32}
DETERMINISTIC: Mapping[str, Any] = {"deterministic": True}

LARGE = 1 << 15
"""From this many elements on, the CPU compiles a kernel rather than leave it to NumPy."""


class Skipped(Exception):
    """A case raises this, with the reason, where the device lacks what it tests."""


@dataclass
class _Result:
    """What a case reported. With no `expected`, the reference run provides it."""

    actual: Array
    expected: Array | None
    tolerance: float
    by_norm: bool
    algorithm: str = ""


class Trial:
    """One run of a case: on the device or, if `is_reference`, on NumPy in float64.

    The case's function takes it as `t`, computes on `t.h` in `t.dtype`, and reports its results
    with `t.check`, `t.call` or `t.jit`.
    """

    def __init__(self, case: "Case", handler: cw.Handler, is_reference: bool) -> None:
        self.h, self.dtype, self.is_reference = handler, case.dtype, is_reference
        if is_reference and case.dtype.is_inexact:
            self.dtype = cw.DataType.COMPLEX128 if case.dtype.is_complex else cw.DataType.FLOAT64
        self.results: dict[str, _Result] = {}
        self.algorithms: list[str] = []
        self._case, self._random = case, np.random.default_rng(0)

    def layout(
        self, shape: Sequence[int], format: cw.TensorFormat = cw.TensorFormat.NCHW
    ) -> cw.TensorDescriptor:
        """A descriptor in the type of this run."""
        return cw.TensorDescriptor(shape, self.dtype, format)

    def rounded(self, values: Any) -> Array:
        """The nearest values that the case's type holds, so that both runs get the same inputs."""
        return np.asarray(values).astype(self._case.dtype.dtype).astype(self.dtype.dtype)

    def sample(self, shape: Sequence[int], std: float = 1.0, mean: float = 0.0) -> Array:
        """New random values from a normal distribution; integers cover their whole range."""
        if self.dtype.is_inexact:
            return self.rounded(self._random.normal(mean, std, shape))
        limits = np.iinfo(self.dtype.dtype)
        return self._random.integers(limits.min, limits.max, shape, self.dtype.dtype)

    def check(
        self,
        label: str,
        actual: Any,
        expected: Any = None,
        tolerance: float | None = None,
        by_norm: bool = False,
    ) -> None:
        """Report a result. `expected` defaults to the reference run's result of this `label`.

        `by_norm` compares norms, where the default compares the largest values.
        """
        if label in self.results:
            raise ValueError(f"the case reports {label!r} twice")
        if expected is not None:
            expected = np.broadcast_to(expected, np.shape(actual))
        tolerance = self.tolerance() if tolerance is None else tolerance
        self.results[label] = _Result(np.asarray(actual), expected, tolerance, by_norm)

    def tolerance(self, notes: frozenset[cw.NumericalNote] = frozenset()) -> float:
        """The tolerance for the case's type and handler, and an algorithm with these notes."""
        tf32 = self._case.handler.get("math") is cw.MathType.TF32
        return tolerance_of(self._case.dtype, tf32, notes)

    def use(self, operation: cw.Operation) -> cw.Operation:
        """Note the operation's algorithm for the report, and return the operation to call.

        On the CPU that is its fastest form, so that compiled code is tested and not NumPy.
        """
        if self.h.device == "cpu":
            operation = self.h.fastest(operation)
        self.algorithms.append(operation.algorithm.name)
        return operation

    def run(self, operation: cw.Operation, *arrays: Any, **scales: Any) -> list[Array]:
        """Call it on arrays, and return its outputs. Those not given start as NaN, or as 1."""
        operation, layouts = self.use(operation), list(operation.operands.values())
        blank = [np.full(d.shape, np.nan if d.dtype.is_float else 1) for d in layouts]
        buffers = list(map(self._buffer, [*arrays, *blank[len(arrays) :]], layouts))
        operation(*buffers, **scales)
        return [b.read(d) for b, d in zip(buffers[len(operation.inputs) :], operation.outputs)]

    def _buffer(self, array: Any, layout: cw.TensorDescriptor) -> cw.Buffer:
        """A buffer with the array. Unlike `h.buffer`, it allows gaps, which it fills with NaN."""
        if layout.is_dense:
            return self.h.buffer(array, layout)
        memory = np.full(layout.nbytes, 255, np.uint8)
        layout.view(memory)[...] = array
        return self.h.buffer(memory, cw.TensorDescriptor(memory.shape, cw.DataType.UINT8))

    def call(
        self,
        operation: cw.Operation,
        *arrays: Any,
        label: str = "",
        tolerance: float | None = None,
        **scales: float,
    ) -> list[Array]:
        """`run`, and `check` each output."""
        outputs = self.run(operation, *arrays, **scales)
        if tolerance is None:
            tolerance = self.tolerance(operation.algorithm.notes)
        for role, output in zip(list(operation.operands)[len(operation.inputs) :], outputs):
            self.check(name := f"{label or operation.name} {role}", output, tolerance=tolerance)
            self.results[name].algorithm = self.algorithms[-1]
        return outputs

    def jit(
        self,
        function: Callable[..., Mapping[str, cw.Tensor]],
        *arrays: Array,
        expected: Mapping[str, Any] | None = None,
        tolerance: float | None = None,
    ) -> None:
        """Compile a function that names its results, and `check` those of a replay."""
        compiled, tensors = cw.jit(function), [cw.tensor(array) for array in arrays]
        compiled(*tensors)
        for label, result in compiled(*tensors).items():
            self.check(label, result.numpy(), expected[label] if expected else None, tolerance)
        assert compiled.plan
        self.algorithms += [each.algorithm.name for each in compiled.plan.program.operations]


@dataclass(frozen=True)
class Verdict:
    """The difference of each result of a case, and the algorithms that gave them."""

    differences: list[Difference]
    algorithms: list[str]

    @property
    def failures(self) -> list[Difference]:
        return [each for each in self.differences if not each.passed]


class Case:
    """One named check of `doctor --full`.

    Args:
        name: its first word is the family, such as matmul. The type is added to it.
        function: takes a `Trial`, then `arguments`.
        dtype: the type in which the device computes.
        handler: arguments for `cw.Handler`.
        **arguments: for `function`.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., None],
        dtype: cw.DataType = cw.DataType.FLOAT32,
        handler: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        self.name, self.function, self.dtype = f"{name} {dtype}", function, dtype
        self.handler, self.arguments = handler or {}, arguments

    def run(self, device: str) -> Verdict:
        """Run the case on the device and compare. Raises `Skipped`, or what the device raises."""
        trial = self._trial(device, is_reference=False)
        if not trial.results:
            raise ValueError("the case checks nothing")
        reference = {}
        if any(result.expected is None for result in trial.results.values()):
            with _numpy_only():
                reference = self._trial("cpu", is_reference=True).results
        differences = []
        for label, result in trial.results.items():
            expected = reference[label].actual if result.expected is None else result.expected
            described = f"{label}, by {result.algorithm}" if result.algorithm else label
            differences.append(
                compare(described, result.actual, expected, result.tolerance, result.by_norm)
            )
        return Verdict(differences, list(dict.fromkeys(filter(None, trial.algorithms))))

    def _trial(self, device: str, is_reference: bool) -> Trial:
        with cw.Handler(device, seed=1, **self.handler) as handler, np.errstate(all="ignore"):
            self.function(trial := Trial(self, handler, is_reference), **self.arguments)
            handler.sync_device()  # so that a fault is not blamed on the next case
        return trial

    def __repr__(self) -> str:
        return self.name


@contextmanager
def _numpy_only() -> Iterator[None]:
    """A block in which new CPU handlers compile nothing."""
    name = "CUDNNWRAP_NUMPY_ONLY"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
