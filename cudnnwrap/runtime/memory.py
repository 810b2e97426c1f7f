"""Blocks of memory, and what each backend must be able to do with them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.enums import MemoryKind
from cudnnwrap.runtime.stream import Event, Stream


@dataclass(eq=False, slots=True)
class MemoryBlock:
    """Memory from a backend. It keeps its events in the pool, so its next user waits for them."""

    address: int
    nbytes: int
    kind: MemoryKind
    host: Array | None
    """The bytes, where the host can address them."""
    owner: object = field(default=None, repr=False)
    """Frees the memory when it is dropped."""
    writer: Event | None = None
    """The end of the last write."""
    readers: dict[int, Event] = field(default_factory=dict)
    """The end of each stream's last read since that write, by the stream's serial number."""
    borrowed: bool = False
    """It belongs to another library, and never enters the pool."""
    exported: bool = False
    """Another library has had it, and may have work pending on it that we know nothing of."""
    writes: int = 0
    """Counts our writes, so that a value computed from it can tell that it is out of date."""
    shared: bool = False
    """Another library may write to it at any time."""
    watchers: tuple[Callable[[], None], ...] = ()
    """Called before each write, so that a variable whose buffer is written knows of it."""
    cache_key: Any = None
    """Where the pool keeps it while it is free: its kind, its size and its stream's lane."""

    def uses(self) -> list[Event]:
        """Return the events that a write must wait for."""
        return [*filter(None, [self.writer]), *self.readers.values()]


class Memory(ABC):
    """A backend's allocator and copies."""

    device: tuple[int, int]
    """DLPack's device type and index."""

    @abstractmethod
    def allocate(self, nbytes: int, kind: MemoryKind) -> MemoryBlock:
        """Return a new block, or raise MemoryError."""

    def free_bytes(self) -> int | None:
        """Return how much device memory could still be allocated, if the backend can tell."""
        return None

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """Enqueue a copy between two blocks of any kind."""

    @abstractmethod
    def upload(self, target: int, source: Array, stream: Stream) -> None:
        """Enqueue a copy of an array of bytes, which the caller may change at once."""

    @abstractmethod
    def download(self, target: Array, source: int, stream: Stream | None) -> None:
        """Copy into an array of bytes, and wait. There is no stream after closing."""

    @abstractmethod
    def fill(self, target: int, pattern: bytes, count: int, stream: Stream) -> None:
        """Enqueue writing a pattern of 1, 2, 4, 8 or 16 bytes `count` times."""

    @abstractmethod
    def holds(self, address: int) -> bool:
        """Whether a GPU pointer is into this device's memory."""

    @abstractmethod
    def keep_until_idle(self, owner: object) -> object:
        """Return a holder of `owner` that, when dropped, first waits for all our pending work."""

    @abstractmethod
    def keep_until_done(self, block: MemoryBlock) -> object:
        """Return a holder of `block` that, when dropped, first waits for the work on that block."""

    @abstractmethod
    def lend_to_host(self, array: Array) -> None:
        """Make it safe for the host to use an array over unified memory while it lives."""

    @abstractmethod
    def bind(self) -> None:
        """Make the device the calling thread's."""

    @abstractmethod
    def drain(self) -> None:
        """Wait for all work on the device."""

    @abstractmethod
    def close(self) -> None:
        """Free what is held besides the blocks."""
