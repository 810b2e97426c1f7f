"""The state of layers, trainers and schedules, as named variables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import cudnnwrap as cw

Array = np.ndarray[Any, np.dtype[Any]]


class StateMismatchError(cw.ArgumentError):
    """A state does not fit what it is loaded into. Nothing has been changed."""


class Stateful(cw.Watched):
    def variables(self) -> Mapping[str, cw.Variable]:
        """All variables that make up the state, by name."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, cw.Tensor]:
        """The present values, which later steps do not change."""
        return {name: variable.detach() for name, variable in self.variables().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Take tensors or NumPy arrays. Unless `strict`, names may be missing or left over."""
        if not isinstance(state, Mapping):
            raise cw.ArgumentTypeError(
                f"load_state_dict takes a dict, such as state_dict() gives; got "
                f"{type(state).__name__}; for a file, use layers.load"
            )
        variables, state = self.variables(), self.adapted(state)
        if not strict:
            variables = {name: variables[name] for name in variables if name in state}
            state = {name: state[name] for name in variables}
        restore(variables, state)
        self.restored()

    def adapted(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Called before a load: `state` as this object takes it. It changes nothing itself."""
        return state

    def restored(self) -> None:
        """Called after a load, to bring up to date whatever follows from the variables."""


def restore(variables: Mapping[str, cw.Variable], state: Mapping[str, Any]) -> None:
    """Assign all values, or else list all that does not fit and assign none."""
    # Older published weights lack batch norm's counter, and PyTorch loads them all the same.
    needed = (name for name in variables if not name.endswith("num_batches_tracked"))
    problems = [f"{name} is missing" for name in needed if name not in state]
    problems += [f"{name} has no place" for name in state if name not in variables]
    arrays = {}
    for name in (name for name in variables if name in state):
        variable, array = variables[name], state[name]
        on_device = isinstance(array, cw.Tensor) and array.handler is variable.handler
        if not (on_device and array.dtype is variable.dtype):
            array = np.asarray(array)
        if array.shape != variable.shape:
            problems.append(f"{name} has shape {array.shape}, not {variable.shape}")
            continue
        try:
            is_tensor = isinstance(array, cw.Tensor)
            arrays[name] = (
                array.detach() if is_tensor else cw.arguments.converted(array, variable.dtype)
            )
        except cw.ArgumentTypeError as error:
            problems.append(f"{name}: {error}")
    if problems:
        raise StateMismatchError("the state does not fit:\n  " + "\n  ".join(problems))
    for name, array in arrays.items():
        variables[name].assign(array)
