"""Scopes: which layer made a node. They only label, so no pass or cache ever compares them."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar

R = TypeVar("R")
NamedParts = Callable[[Any], Iterable[tuple[str, object]]]
"""From an object to each object within it, with its dotted name."""


class Scope:
    """One use of `named_scope`. It keeps no layer alive, and finds its path only when asked."""

    def __init__(
        self, subject: object, parts: NamedParts | None = None, outer: "Scope | None" = None
    ) -> None:
        self._name = subject if isinstance(subject, str) else None
        self._owner = None if isinstance(subject, str) else weakref.ref(subject)
        self._parts, self.outer = parts, outer
        self.kind = "" if isinstance(subject, str) else type(subject).__name__
        """The layer's class, or "" for a scope that is only a name."""
        self.forward: Scope | None = None
        """For the ops of a gradient, the scope of the op whose gradient it is."""
        self._calls: dict[int, int] = {}
        """By id, how often this layer has called each other one."""
        self._earlier_calls = 0
        """How often the layer around it had called it before."""
        while outer is not None and outer._owner is None:
            outer = outer.outer
        if outer is not None and self._owner is not None:
            self._earlier_calls = outer._calls.get(id(subject), 0)
            outer._calls[id(subject)] = self._earlier_calls + 1

    def of_gradient(self) -> "Scope":
        if self.forward is not None:
            return self
        scope = Scope("", outer=self.outer)
        scope._owner, scope.kind, scope.forward = self._owner, self.kind, self
        return scope

    @property
    def owner(self) -> Any:
        """The layer, while it is alive."""
        return self._owner and self._owner()

    @cached_property
    def path(self) -> str:
        """The dotted name within the outermost layer, whose own is ""."""
        if self.forward is not None:
            return self.forward.path
        outer, owner = self.outer, self.owner
        while outer is not None and owner is not None:
            if names := outer._names.get(id(owner)):  # with several, each call takes the next
                return _joined(outer.path, names[self._earlier_calls % len(names)])
            outer = outer.outer
        if self.outer is None:
            return self._name or ""
        # A layer that the one around it does not hold, as when `forward` makes it, has no name.
        return _joined(self.outer.path, self._name or (self.outer.kind and self.kind))

    @cached_property
    def _names(self) -> dict[int, list[str]]:
        """By id, the names of each object within the owner that lead through the fewest others."""
        if self._parts is None or (owner := self.owner) is None:
            return {}
        parts = dict(self._parts(owner))
        by_depth: dict[int, dict[int, list[str]]] = {}
        for name, part in parts.items():
            depth = sum(x in parts for x in itertools.accumulate(name.split("."), _joined))
            by_depth.setdefault(id(part), {}).setdefault(depth, []).append(name)
        return {key: names[min(names)] for key, names in by_depth.items()}

    @property
    def network(self) -> int | None:
        """Identifies the outermost layer, even once that is gone."""
        outermost = self.outer and self.outer.network
        return outermost or (id(self._owner) if self._owner else None)

    def __str__(self) -> str:
        return f"{self.path} ({self.kind})" if self.path and self.kind else self.path or self.kind


def distinct_labels(scopes: Iterable[Scope]) -> Callable[[Scope], str]:
    """`str` for these scopes, but networks whose layers would share a name are numbered."""
    networks: dict[str, set[int | None]] = {}
    in_order: dict[int | None, None] = {}
    for scope in scopes:
        networks.setdefault(str(scope), set()).add(scope.network)
        in_order[scope.network] = None
    clashing = {x for alike in networks.values() if len(alike) > 1 for x in alike if x}
    suffixes = {
        x: f" of network {n}" for n, x in enumerate(filter(clashing.__contains__, in_order), 1)
    }
    return lambda scope: f"{scope}{suffixes.get(scope.network, '')}"


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


class _NewNodes(threading.local):
    scope: Scope | None = None


new_nodes = _NewNodes()
"""Holds the scope of the nodes that this thread is making."""


def in_scope(scope: Scope | None, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Calls a function, whose new nodes get `scope`. With None, the present one holds."""
    outer = new_nodes.scope
    try:
        new_nodes.scope = scope or outer
        return function(*args, **kwargs)
    finally:
        new_nodes.scope = outer
