"""The estimates of one case as text: a row for each step, the totals, and what needs attention."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from benchmarks.gpu_model.steps import LARGE_BYTES, Part, slowdown

_WIDEST_LABEL = 110


@dataclass(frozen=True)
class Row:
    step: int
    """Its number, as in the plan's printout."""
    runs: int
    part: Part
    measured: float | None = None
    """The seconds of the whole step, in its first row."""


@dataclass(frozen=True)
class Report:
    title: str
    rows: list[Row]
    tokens: int = 0
    device: str = ""

    def seconds(self, of_libraries: bool) -> float:
        return sum(x.runs * x.part.seconds for x in self.rows if x.part.is_library == of_libraries)

    @property
    def total(self) -> float:
        return self.seconds(True) + self.seconds(False)

    @property
    def is_within_limits(self) -> bool:
        return not any(row.part.broken for row in self.rows)

    def table(self, with_bounds: bool) -> Iterator[str]:
        measured = "  measured µs" * any(row.measured is not None for row in self.rows)
        yield f"step         MB  sectors  bound           x bytes  estimated µs{measured}"
        for row in self.rows:
            part, kernel = row.part, row.part.kernel
            is_large = kernel and part.nbytes >= LARGE_BYTES / 16
            use = f"{kernel.sector_use:.0%}" if kernel and is_large else ""
            ratio = f"{slowdown(kernel):.2f}" if kernel and is_large else ""
            time = "" if row.measured is None else f"{row.measured * 1e6:.1f}"
            marks = "!" if part.broken else "?" if kernel and kernel.assumptions else " "
            runs = f"{row.runs} times: " * (row.runs > 1)
            yield (
                f"{row.step:4} {part.nbytes / 1e6:10.2f} {use:>8}  {part.bound:15} {ratio:>7} "
                f"{part.seconds * 1e6:13.1f}{time:>{len(measured)}} {marks} {runs}{_short(part)}"
            )
            if with_bounds and kernel:
                bounds = ", ".join(f"{x} {t * 1e6:.1f}" for x, t in kernel.bounds.items() if t)
                yield (
                    f"{'':17}{bounds}; {kernel.blocks:,} blocks, {kernel.registers} registers, "
                    f"{kernel.instructions:,} instructions, "
                    f"{kernel.bank_conflicts:,} bank conflicts"
                )

    def summary(self) -> Iterator[str]:
        rate = f", {self.tokens / self.total:,.0f} tokens a second" if self.tokens else ""
        yield (
            f"Estimated: {_ms(self.total)} in all{rate}; generated kernels "
            f"{_ms(self.seconds(False))}, library calls {_ms(self.seconds(True))}"
        )
        if times := [row.measured for row in self.rows if row.measured is not None]:
            yield f"Measured on {self.device}, step by step: {_ms(sum(times))}"
        assumed = ((x, r) for r in self.rows if r.part.kernel for x in r.part.kernel.assumptions)
        for text, steps in _grouped(assumed):
            yield f"? {steps}: {text}"
        broken = (
            (f"{' and '.join(x.part.broken)}: {_short(x.part)}", x)
            for x in self.rows
            if x.part.broken
        )
        for text, steps in _grouped(broken):
            yield f"! {steps}: {text}"


def _grouped(notes: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, str]]:
    """Each text once, with the steps that it is said of."""
    groups = defaultdict[str, dict[int, None]](dict)
    for text, row in notes:
        groups[text][row.step] = None
    for text, steps in groups.items():
        first = ", ".join(map(str, list(steps)[:6]))
        more = f" and {len(steps) - 6} more" * (len(steps) > 6)
        yield text, f"step{'s' * (len(steps) > 1)} {first}{more}"


def _short(part: Part) -> str:
    return part.label if len(part.label) <= _WIDEST_LABEL else f"{part.label[:_WIDEST_LABEL]}..."


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"
