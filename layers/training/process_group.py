"""Team: what a run settles on the host, whether it has one process or several."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import cudnnwrap as cw

T = TypeVar("T")


def require_world(world: object) -> cw.distributed.World:
    if not isinstance(world, cw.distributed.World):
        raise cw.ArgumentTypeError(f"world must come from cw.distributed.init(); got {world!r}")
    return world


class ProcessGroup:
    """The ranks of a world or, without one, this process alone."""

    def __init__(self, world: cw.distributed.World | None) -> None:
        self.world = None if world is None else require_world(world)
        self.size, self.rank = (world.size, world.rank) if world else (1, 0)
        self.leads = self.rank == 0

    def share(self, count: int, least: int = 1) -> slice:
        return self.world.share(count, least) if self.world else slice(0, count)

    def gather(self, value: T) -> list[T]:
        return self.world.all_gather_objects(value) if self.world else [value]

    def any(self, wish: bool) -> bool:
        return self.world.any(wish) if self.world else wish

    def each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. If one raises, all do, so that they stay in step."""
        try:
            result = action()
        except Exception as error:
            self.gather((None, _portable(error)))
            raise
        outcomes = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if isinstance(failure, Exception):
                failure.add_note(f"This happened on rank {rank}.")
                raise failure
        return [result for result, _ in outcomes]

    def leader(self, action: Callable[[], T]) -> T:
        """What only rank 0 does, such as writing a file. The others wait for its result."""
        results: list[Any] = self.each(action if self.leads else lambda: None)
        result: T = results[0]
        return result

    def require_same(self, **facts: object) -> None:
        first, *others = self.gather({name: repr(fact) for name, fact in facts.items()})
        for rank, theirs in enumerate(others, 1):
            if names := [name for name in first if theirs.get(name) != first[name]]:
                raise cw.ArgumentError(
                    f"all ranks need the same arguments, data and checkpoint, but {names[0]} is "
                    f"{first[names[0]]:.200} on rank 0 and {theirs.get(names[0])!s:.200} on "
                    f"rank {rank}"
                )


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return cw.StateError(f"{type(error).__name__}: {error}")
    return copy
