"""`h.communicator`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.descriptors import TensorDescriptor, dense, require_descriptor
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.ranks import Ranks, ReduceMode, current_ranks
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

TOKEN = dense((), DataType.UINT8)
"""An operand that is never read. It puts a plan's collective after the one that wrote it."""


@dataclass(frozen=True)
class Collective:
    """A checked call: "all_reduce" with its `mode`, "broadcast" with its `root`, "all_gather"."""

    name: str
    x: TensorDescriptor
    mode: ReduceMode = ReduceMode.SUM
    root: int = 0

    def __post_init__(self) -> None:
        x = require_descriptor(self.x, "x")
        if not x.size:
            raise ShapeError(f"{self.name} takes at least one element; got shape {x.shape}")
        if not x.is_dense:
            raise ArgumentError(f"{self.name} needs a layout with no gaps or overlaps; got {x}")
        integer(self.root, "root", 0, current_ranks().size)
        adds = ReduceMode.require(self.mode, "mode") is ReduceMode.SUM
        if self.name == "all_reduce" and (
            x.dtype.is_half or x.dtype is DataType.BOOL or (x.dtype.is_complex and not adds)
        ):
            raise ArgumentTypeError(f"all_reduce cannot take the {self.mode.value} of {x.dtype}")

    @property
    def output(self) -> TensorDescriptor:
        x = self.x
        if self.name != "all_gather":
            return x
        order = 0, *(axis + 1 for axis in x.order)
        return dense((current_ranks().size, *x.shape), x.dtype, order)

    @property
    def unit(self) -> DataType:
        """The type in which the elements are sent."""
        return self.x.dtype.real if self.name == "all_reduce" else DataType.UINT8

    def __str__(self) -> str:
        """Equal on ranks whose calls fit together."""
        x = self.x
        detail = {"all_reduce": f", {self.mode.value}", "broadcast": f", root {self.root}"}
        order = "" if x.order == tuple(range(x.ndim)) else f" in order {x.order}"
        return f"{self.name}({x.dtype}{list(x.shape)}{order}{detail.get(self.name, '')})"


class Communicator(ABC):
    """Collectives among the ranks of `cw.distributed.init()`, which it connects on first use.

    Each is a prepared operation on two buffers, which all ranks call in the same order.
    """

    library: str

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._ranks: Ranks | None = None
        self.turn: Any = None
        """The variable that holds the token between jitted collectives. Level 2 makes it."""

    def all_reduce(self, x: TensorDescriptor, mode: ReduceMode = ReduceMode.SUM) -> Operation:
        """Prepare to combine the ranks' values element by element, on the buffers `x, y`.

        They may be one buffer.

        Args:
            x: each rank's values, with no gaps; not of a half type or bool. It also describes `y`.
            mode: the sum, the maximum or the minimum. Complex numbers have only the sum.
        """
        return self.prepare(Collective("all_reduce", x, mode))

    def broadcast(self, x: TensorDescriptor, root: int = 0) -> Operation:
        """Prepare to give each rank the values of one, on the buffers `x, y`.

        They may be one buffer.

        Args:
            x: the values, with no gaps. It also describes `y`.
            root: the rank whose `x` is sent.
        """
        return self.prepare(Collective("broadcast", x, root=root))

    def all_gather(self, x: TensorDescriptor) -> Operation:
        """Prepare to stack the ranks' values along a new first axis, on the buffers `x, y`.

        Args:
            x: each rank's values, with no gaps. `y` has shape `(ranks, *x.shape)`.
        """
        return self.prepare(Collective("all_gather", x))

    def prepare(self, call: Collective, takes_token: bool = False) -> Operation:
        """Prepare a collective that is already checked, as a compiled plan's is.

        Args:
            call: which collective, on what.
            takes_token: add an operand after `x` that is never read, and orders a plan's steps.
        """
        with self._runtime.lock:
            self._runtime.check_open()
            if self._ranks is None:
                self._connect(current_ranks())
                self._ranks = current_ranks()
            elif self._ranks is not current_ranks():
                raise StateError("this communicator was used before cw.distributed.init()")
            return _Exchange(self._runtime, self, call, takes_token)

    @abstractmethod
    def _connect(self, ranks: Ranks) -> None: ...

    @abstractmethod
    def task(self, call: Collective, source: Buffer, target: Buffer) -> Task:
        """What each backend defines: a function of a stream that enqueues the collective.

        Args:
            call: which collective.
            source, target: the buffers `x` and `y`, already checked.
        """

    def close(self) -> None:
        """Release what it holds. Closing its handler does this."""
        self.turn = None


class _Exchange(Operation):
    default_beta = None

    def __init__(
        self, runtime: Runtime, communicator: Communicator, call: Collective, takes_token: bool
    ) -> None:
        token = {"token": TOKEN} if takes_token else {}
        super().__init__(runtime, call.name, {"x": call.x, **token, "y": call.output})
        self._communicator, self._call = communicator, call
        self.method, self.in_place = communicator.library, call.name != "all_gather"

    @property
    def pure(self) -> bool:
        return False

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        return self._communicator.task(self._call, buffers[0], buffers[-1])
