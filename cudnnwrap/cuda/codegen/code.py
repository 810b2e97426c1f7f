"""The lines of one function's body, as they are written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cudnnwrap.base.sizes import Size
from cudnnwrap.cuda.codegen.numbers import NumberArguments
from cudnnwrap.ir.kernel import Kernel

INT_LIMIT = 1 << 30
"""Indices have 32 bits while a kernel's points and bytes are fewer, which leaves room for sums."""

Axes = Sequence[tuple[int, int]]
"""Each axis with its number of steps, outermost first."""


class Code:
    """Collects statements of CUDA C. Sizes are constants or, if symbolic, arguments."""

    def __init__(self, kernel: Kernel, arguments: NumberArguments) -> None:
        self.kernel, self.arguments = kernel, arguments
        self.lines: list[str] = []
        counts = kernel.count(kernel.all_axes), *(d.nbytes for d in kernel.operands)
        self.index = "int" if all(count < INT_LIMIT for count in counts) else "long long"
        """The C type of positions and offsets."""
        self.copied: set[int] = set()
        """The slots of the operands that `ShortRows` holds in shared memory."""
        self.has_indices = any(x.op == "axis" for x in kernel.expressions)
        self._depth, self._count = 1, 0

    def emit(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line for line in lines]

    def number(self, value: int | Size) -> str:
        return self.arguments.integer(value, self.index)

    def new_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def declare(self, c_type: str, value: str, qualifier: str = "const ") -> str:
        name = self.new_name()
        self.lines.append(f"{'  ' * self._depth}{qualifier}{c_type} {name} = {value};")
        return name

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.emit(opening + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.emit("}")

    @contextmanager
    def recorded(self) -> Iterator[list[str]]:
        """It gives a list that ends up with the lines written inside, so they can be repeated."""
        start, lines = len(self.lines), list[str]()
        yield lines
        lines += self.lines[start:]

    @contextmanager
    def counted(self, count: int, unrolled: bool = True) -> Iterator[str]:
        """A loop of a fixed length. It gives the name of the counter."""
        if count == 1:
            yield "0"
            return
        name = self.new_name()
        self.emit(f"#pragma unroll {count if unrolled else 1}")
        with self.block(f"for (int {name} = 0; {name} < {count}; ++{name})"):
            yield name

    def unravel(self, flat: str, axes: Axes) -> dict[int, str]:
        """The step along each of the axes, from their row-major number."""
        steps = {}
        for axis, count in reversed(axes[1:]):
            steps[axis] = self.declare(
                self.index, self.arguments.remainder(flat, count, self.index)
            )
            flat = self.declare(self.index, self.arguments.quotient(flat, count, self.index))
        return steps | {axis: flat for axis, _ in axes[:1]}
