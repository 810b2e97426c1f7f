"""The means to write a call as products, kernels and loops of those, which every backend runs."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cudnnwrap.base.descriptors import Shape, dense, strided
from cudnnwrap.base.enums import DataType
from cudnnwrap.library.calls.call import CallSpec, Operands
from cudnnwrap.library.calls.dropout import RANDOM_STATE
from cudnnwrap.library.calls.generic_loops import generic_kernel
from cudnnwrap.library.calls.kernels import GenericLaunch
from cudnnwrap.library.calls.loops import KernelBuilder, LoopBuilder
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.library.calls.places import STATE, WORKSPACE, Place, PlaceAllocator

Places = Mapping[str, Place | None]
"""A kernel's operands by name. Those that are None are left out."""


class ScheduledCall(CallSpec):
    """A call that is defined by a schedule, so that it runs where no library implements it."""

    default_beta = None

    @property
    @abstractmethod
    def work(self) -> int:
        """About how many multiplications it takes."""

    @property
    def may_round_factors(self) -> bool:
        """Whether its products may round their float32 factors to bfloat16."""
        return False

    @abstractmethod
    def define(self, schedule: "ScheduleBuilder") -> None:
        """Write the stages that compute the outputs."""


@dataclass(frozen=True)
class Constants(CallSpec):
    """Writes int32 numbers that the host knows, in a way that a graph can capture."""

    values: tuple[int, ...]

    name = "constants"

    @property
    def operands(self) -> Operands:
        return {"y": dense((len(self.values),), DataType.INT32)}


class Stage(NamedTuple):
    """A call, with a place for each of its operands."""

    call: CallSpec
    places: Sequence[Place]


class TimeLoop(NamedTuple):
    """Stages that run `steps` times. The right factor of a product is the same in each step."""

    steps: int
    body: Sequence[Stage]


class ScheduleBuilder:
    """Collects the stages of one call, in order."""

    def __init__(self, operands: Operands) -> None:
        self.places = {name: Place(name, layout) for name, layout in operands.items()}
        self.workspace = PlaceAllocator(WORKSPACE)
        self.stages: list[Any] = []
        self.draws = False
        """Whether it uses the random state."""

    def random_state(self) -> Place:
        self.draws = True
        return Place(STATE, RANDOM_STATE)

    def call(self, call: CallSpec, *places: Place) -> None:
        self.stages.append(Stage(call, places))

    def matmul(self, a: Place, b: Place, c: Place) -> None:
        """`c = a @ b`, where c is row-major with no gaps."""
        self.call(replace(Matmul.checked(a.layout, b.layout), c=c.layout), a, b, c)

    def copy(self, source: Place, target: Place) -> None:
        """Copy into another layout or floating-point type."""
        self.kernel(_copy, target.shape, {"x": source}, {"y": target})

    def kernel(
        self,
        define: Callable[..., None],
        shape: Shape,
        reads: Places,
        writes: Places,
        *settings: Hashable,
    ) -> None:
        """Add the kernel that `define(loop, operands, *settings)` writes, for a loop over `shape`.

        It may also load what it `writes`. Extents and strides other than 0 and 1 are its
        arguments, so other sizes use the same code.
        """
        places = {name: place for name, place in {**reads, **writes}.items() if place}
        outputs = len(places.keys() & writes.keys())
        # Any alignment is served by the same code.
        layouts = {
            name: strided(x.shape, x.layout.dtype, x.layout.strides, x.layout.dtype.itemsize)
            for name, x in places.items()
        }
        kernel = generic_kernel(_over_shape, (define, *settings), layouts, outputs, shape)
        self.call(GenericLaunch((kernel,)), *places.values())

    @contextmanager
    def loop(self, steps: int) -> Iterator[None]:
        """Repeat the products and kernels that are added inside."""
        outer, self.stages = self.stages, []
        yield
        self.stages = [*outer, TimeLoop(steps, self.stages)]


def _over_shape(loops: KernelBuilder, kernel: tuple[Any, ...], *shape: int) -> None:
    define, *settings = kernel
    extents = tuple(0 if n == 0 else 1 if n == 1 else n for n in shape)
    define(loops.over(dense(extents, DataType.BOOL)), loops.layouts, *settings)


def _copy(loop: LoopBuilder, operands: Operands) -> None:
    loop.store("y", loop.load("x"))
