"""An exponential moving average of a network's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import cudnnwrap as cw
from layers.nn.layer import Layer, require_network
from layers.state import Stateful, StateMismatchError
from layers.trainers.settings import state_variable

UPDATE_COUNT = "EMA.updates"
"""The one name in an EMA's state that is not one of its network's."""
_WARMUP = 9
"""With it, the warm-up's average lags behind by about a tenth of the updates so far."""


class EMA(Stateful):
    """An exponential moving average of a network's weights, which often validates better.

    An update that follows `n` earlier ones computes:

        d = min(decay, n / (n + 9))
        average = d * average + (1 - d) * weight

    So the first update copies the weights, and even a short run forgets its start. Float buffers,
    such as batch norm's running statistics, are averaged too, and integer ones are copied. Half
    types are averaged in float32. `layers.save` and `layers.load` take an EMA, and
    `layers.load(path, net, ema=True)` reads a saved one into a network.

    Args:
        net: the network. Until the first update, the average is a copy of its present weights.
        decay: the share of the average that each update keeps, from 0 to below 1.
        warmup: with False, `d` is `decay` from the second update on, as in PyTorch's
            `AveragedModel`. The first weights then linger for some `1 / (1 - decay)` updates.

    Attributes:
        net: as the argument.

    Example:
        >>> net = layers.Linear(1, 1, bias=False)
        >>> ema = layers.EMA(net, decay=0.75, warmup=False)
        >>> for value in (4, 8):
        ...     net.weight[0, 0] = value
        ...     ema.update()
        >>> with ema.applied():
        ...     net.weight.item()
        5.0
        >>> net.weight.item()
        8.0
    """

    def __init__(self, net: Layer, decay: float = 0.999, *, warmup: bool = True) -> None:
        require_network(net)
        self._decay = cw.arguments.number(decay, "decay")
        self._warmup = cw.arguments.flag(warmup, "warmup")
        if not 0 <= self._decay < 1:
            raise cw.ArgumentError(f"decay must be from 0 to below 1, such as 0.999; got {decay}")
        self.net, self._sources = net, dict(net.variables())
        handlers = {x.handler for x in self._sources.values()}
        if len(handlers) != 1:
            raise cw.ArgumentError(
                f"EMA needs a network with weights, all on one handler; they are on {len(handlers)}"
            )
        (handler,) = handlers
        self._averages = {
            x: state_variable(handler, x, x.dtype.widened if x.dtype.is_float else x.dtype)
            for x in dict.fromkeys(self._sources.values())
        }
        self._updates = state_variable(handler, 0)
        self._is_applied = False

    def update(self, when: cw.Tensor | None = None) -> None:
        """Moves the average towards the weights, on the device, so it may be called under `jit`.

        Args:
            when: a boolean tensor of one element. If it is false, nothing changes.

        Raises:
            StateError: within `applied`, or if the network has replaced a variable.
        """
        if self._is_applied:
            raise cw.StateError("within applied() the network holds the average; update after it")
        self._require_current()
        cw.update(
            _updated,
            [self._updates, *self._averages.values()],
            *self._averages,
            *([] if when is None else [_checked_condition(when)]),
            count=len(self._averages),
            decay=self._decay,
            warmup=self._warmup,
        )

    @contextmanager
    def applied(self) -> Iterator[Layer]:
        """Puts the average into the network for a `with` block, which receives the network.

        Afterwards, even after an error, the network has exactly the weights and buffers that it
        had before. Those take memory of their own meanwhile. Its end waits for the device, so put
        the block around calls of jitted functions, which need no new plan, and not inside one.
        """
        self._require_current()
        weights, was_applied = list(self._averages), self._is_applied
        earlier = [x.detach() for x in weights]
        try:
            self._is_applied = True
            cw.update(_second_half, weights, *self._averages.values())
            yield self.net
        finally:
            try:
                # No variable is written while a bad index is unreported, and a read reports it.
                self._updates.item()
            finally:
                cw.update(_second_half, weights, *earlier)
                self._is_applied = was_applied

    def copy_to(self, net: Layer) -> None:
        """Writes the average into a network for good.

        Args:
            net: `self.net`, or another network with the same names and shapes.

        Raises:
            StateMismatchError: if it does not fit. Nothing has then been changed.
        """
        require_network(net)
        net.load_state_dict({name: self._averages[x] for name, x in self._sources.items()})

    def variables(self) -> Mapping[str, cw.Variable]:
        """The averages by the names of the network's `state_dict`, and the count of updates."""
        averages = {name: self._averages[x] for name, x in self._sources.items()}
        return {**averages, UPDATE_COUNT: self._updates}

    def _adapt_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        if not state:
            raise StateMismatchError("no EMA was saved; load the rest without it")
        return state

    def _require_current(self) -> None:
        for name, variable in self._sources.items():
            if variable.retired:
                raise cw.StateError(
                    f"{name} has been replaced in its network (by assignment or astype); "
                    "make a new EMA"
                )


def _checked_condition(when: object) -> cw.Tensor:
    """The argument `when` as a scalar."""
    if not isinstance(when, cw.Tensor) or when.dtype is not cw.DataType.BOOL or when.size != 1:
        got = f"{when.dtype} {when.shape}" if isinstance(when, cw.Tensor) else type(when).__name__
        raise cw.ArgumentTypeError(f"when must be a boolean tensor of one element; got {got}")
    return when.reshape(())


def _updated(updates: Any, *values: Any, count: int, decay: float, warmup: bool) -> list[Any]:
    """The formula of `EMA.update`. `values` are `count` averages, their weights, and any `when`."""
    averages, weights, when = values[:count], values[count : 2 * count], values[2 * count :]
    share = 1 - cw.minimum(updates / (updates + _WARMUP) if warmup else cw.sign(updates), decay)
    results = [updates + 1]
    for average, weight in zip(averages, weights):
        new = weight.astype(average.dtype)
        if average.dtype.is_inexact:
            moved = average + (new - average) * share.astype(average.dtype)
            # An infinite value, as in an attention mask, is copied: `moved` would be NaN.
            new = cw.where((updates > 0) & cw.isfinite(average), moved, new)
        results.append(new)
    if when:
        return [cw.where(when[0], new, old) for new, old in zip(results, (updates, *averages))]
    return results


def _second_half(*values: Any) -> tuple[Any, ...]:
    """The formula that assigns an operand to each variable."""
    return values[len(values) // 2 :]
