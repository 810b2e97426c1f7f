"""The state of layers, trainers and schedules, as named variables."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import cudnnwrap as cw

Array = np.ndarray[Any, np.dtype[Any]]


class StateMismatchError(cw.ArgumentError):
    """A state does not fit what it is loaded into. Nothing has been changed."""


class IncompatibleKeys(NamedTuple):
    """The names that `load_state_dict` found no value for, and those that it found no place for."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Stateful:
    def variables(self) -> Mapping[str, cw.Variable]:
        """All variables that make up the state, by name."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, cw.Tensor]:
        """The present values, which later steps do not change."""
        variables = self.variables()
        values = {variable: variable.detach() for variable in variables.values()}
        return {name: values[variable] for name, variable in variables.items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Write values to the variables. If any does not fit, it lists those and writes none.

        Args:
            state: tensors or NumPy arrays by name. A variable with several names needs only one.
            strict: whether a name that is missing or left over is an error. A state in which no
                name matches always is.

        Returns:
            `missing_keys` and `unexpected_keys`, which are empty if `strict`.
        """
        if not isinstance(state, Mapping):
            raise cw.ArgumentTypeError(
                f"load_state_dict takes a dict, such as state_dict() gives; got "
                f"{type(state).__name__}; for a file, use layers.load"
            )
        keys = restore(self.variables(), self.adapted(state), strict)
        self.restored()
        return keys

    def adapted(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Called before a load: `state` as this object takes it. It changes nothing itself."""
        return state

    def restored(self) -> None:
        """Called after a load, to bring up to date whatever follows from the variables."""


def restore(
    variables: Mapping[str, cw.Variable], state: Mapping[str, Any], strict: bool = True
) -> IncompatibleKeys:
    """Assign all values, or else list all that does not fit and assign none."""
    names = defaultdict[cw.Variable, list[str]](list)  # a tied weight has several
    for name, variable in variables.items():
        if name in state:
            names[variable].append(name)
    # Older published weights lack batch norm's counter, and PyTorch loads them all the same.
    needed = (name for name in variables if not name.endswith("num_batches_tracked"))
    keys = IncompatibleKeys(
        [name for name in needed if variables[name] not in names],
        [name for name in state if name not in variables],
    )
    problems = []
    if strict:
        problems += [f"{name} is missing" for name in keys.missing_keys]
        problems += [f"{name} has no place" for name in keys.unexpected_keys]
    elif any(keys) and not names:
        problems.append(
            f"no name matches: it has {_some(state)}, and {_some(variables)} are needed"
        )
    values = {}
    for variable, (name, *others) in names.items():
        try:
            values[variable] = _fitted(name, state[name], variable)
            for other in (other for other in others if state[other] is not state[name]):
                _require_equal(
                    name, values[variable], other, _fitted(other, state[other], variable)
                )
        except StateMismatchError as error:
            problems.append(str(error))
    if problems:
        raise StateMismatchError("the state does not fit:\n  " + "\n  ".join(problems))
    for variable, value in values.items():
        variable.assign(value)
    return keys


def _some(names: Mapping[str, Any]) -> str:
    listed = ", ".join(map(str, list(names)[:3])) or "none"
    return f"{listed} and {len(names) - 3} more" if len(names) > 3 else listed


def _fitted(name: str, given: Any, variable: cw.Variable) -> cw.Tensor | Array:
    """The value in the variable's type, to which it may be rounded."""
    value = given.detach() if isinstance(given, cw.Tensor) else np.asarray(given)
    if value.shape != variable.shape:
        raise StateMismatchError(f"{name} has shape {value.shape}, not {variable.shape}")
    on_device = isinstance(value, cw.Tensor) and value.handler is variable.handler
    if on_device and value.dtype is variable.dtype:
        return value
    array = np.asarray(value)
    if variable.dtype.is_inexact and array.dtype.kind in "biu" and hasattr(given, "dtype"):
        raise StateMismatchError(
            f"{name} holds {array.dtype}, not floats; quantised weights need their scales applied"
        )
    try:
        converted = cw.arguments.converted(array, variable.dtype)
    except cw.ArgumentTypeError as error:
        raise StateMismatchError(f"{name}: {error}") from None
    if converted is not array and (np.isinf(converted) > np.isinf(array)).any():
        raise StateMismatchError(f"{name} has values that are too large for {variable.dtype}")
    return converted


def _require_equal(name: str, value: Any, other_name: str, other: Any) -> None:
    a, b = np.asarray(value), np.asarray(other)
    if not ((a == b) | (np.isnan(a) & np.isnan(b))).all():
        raise StateMismatchError(f"{name} and {other_name} are tied, and their values differ")
