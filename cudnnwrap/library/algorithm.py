"""Algorithm: one way in which a library can do a call."""

from dataclasses import dataclass, field

from cudnnwrap.base.enums import NumericalNote
from cudnnwrap.base.errors import LibraryError


class RefusedError(LibraryError):
    """A library will not do a call in this way. The device is sound, and another way may work."""


@dataclass(frozen=True)
class Algorithm:
    """One way to do a call, as `operation.algorithms()` lists them.

    To ask for it again, pass it or only its `name` as `algorithm=`. A name holds for one kind of
    device and one version of its library.

    Attributes:
        name: identifies it; on a GPU, cuDNN's engine and its knobs.
        workspace_size: the bytes of scratch memory that it needs.
        notes: what the library says of its arithmetic.
        seconds: the time of one call, if it has been timed. Comparisons ignore it.
    """

    name: str
    workspace_size: int
    notes: frozenset[NumericalNote] = frozenset()
    seconds: float | None = field(default=None, compare=False)

    def __str__(self) -> str:
        notes = "".join(f", {name}" for name in sorted(note.name for note in self.notes))
        time = "" if self.seconds is None else f", {self.seconds * 1e3:.3f} ms"
        return f"{self.name}: {self.workspace_size:,} bytes of workspace{notes}{time}"
