"""A barrier to fusion."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cudnnwrap.graph.ops import barrier
from cudnnwrap.tensor.tensor import Tensor, run

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def fusion_barrier(x: ArrayLike) -> Tensor:
    """Returns `x`. A plan stores it, and does not compute it in the kernels that use the result.

    Those kernels then read it as they would an argument, so the order in which they add up does not
    depend on how it was made.

    Args:
        x: a tensor, or anything that `cw.tensor` takes.

    Example:
        >>> f = cw.jit(lambda x: cw.fusion_barrier(x + 1) * 2)
        >>> f(cw.ones(2)).tolist(), f.plan.steps
        ([4.0, 4.0], ['kernel [2]: add', 'kernel [2]: multiply'])
    """
    return run(barrier.fusion_barrier, x)
