"""What differs for the reductions that carry several variables: "m2" and "exp_rest"."""

from cudnnwrap.ir.expr import exp_rest, m2
from cudnnwrap.ir.expr.scalar import Expr, make

Recurrence = m2.Welford | exp_rest.OnlineSum
_MODULES = {"m2": m2, "exp_rest": exp_rest}
_RECURRENCES: dict[str, type[Recurrence]] = {"m2": m2.Welford, "exp_rest": exp_rest.OnlineSum}


def recurrences_of(reductions: list[Expr]) -> dict[Expr, Recurrence]:
    """For those of the reductions that are not a plain sum or extreme."""
    return {x: _RECURRENCES[x.detail[0]](x) for x in reductions if x.detail[0] in _RECURRENCES}


def parts(reduction: Expr) -> list[Expr]:
    """The partial results that each chunk of a reduction of any kind must store."""
    module = _MODULES.get(reduction.detail[0])
    return module.parts(reduction) if module else [reduction]


def from_parts(reduction: Expr, loaded: list[Expr]) -> Expr:
    """The reduction's value, by reductions over the `parts` that its chunks stored."""
    if module := _MODULES.get(reduction.detail[0]):
        joined: Expr = module.from_parts(reduction, loaded)
        return joined
    return make("reduce", reduction.dtype, (loaded[0],), reduction.detail)
