"""Batch norm whose batch is shared among the ranks of a job."""

from collections.abc import Callable
from typing import Any

from cudnnwrap.ir.expr.operand import where
from cudnnwrap.tensor.custom import custom_op
from cudnnwrap.tensor.functions.creation import full_like
from cudnnwrap.tensor.functions.shaping import stack
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, as_tensor


class SharedBatch:
    """Within this block, `batch_norm` in training takes its statistics from all ranks.

    Args:
        all_gather: stacks a tensor of each rank; None if there is only one rank.
        weight: the weight that the trainer will give to this rank's gradients.
    """

    def __init__(self, all_gather: Callable[[Tensor], Tensor] | None, weight: Any) -> None:
        self._all_gather, self._weight = all_gather, weight
        self._previous: list[tuple[Any, bool]] = []

    def __enter__(self) -> None:
        self._previous.append((modes.shared_batch, modes.transforming))
        if self._all_gather is not None:
            # `transforming` makes a jitted function run its Python, since its plans were traced
            # without this block.
            modes.shared_batch, modes.transforming = self, True

    def __exit__(self, *error: object) -> None:
        modes.shared_batch, modes.transforming = self._previous.pop()

    def moments(self, mean: Tensor, variance: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The whole batch's mean, biased variance and count, from those of this rank's share."""
        assert self._all_gather is not None
        weight = as_tensor(self._weight, mean._context, mean.dtype)
        weight = weight.detach().reshape(()).astype(mean.dtype)

        def scaled_in_backward(x: Tensor, factor: Tensor) -> Tensor:
            """`x` itself, whose cotangent is multiplied by `factor`."""
            return custom_op(Tensor.detach, lambda g, y, x: where(weight > 0, g * factor, 0))(x)

        own = where(weight > 0, stack([mean, variance, full_like(mean, count)]), 0)
        # The trainer multiplies this rank's gradients by `weight` later. A cotangent that goes to
        # other ranks needs that factor now, and one that comes from them must not get it twice.
        gathered = scaled_in_backward(self._all_gather(scaled_in_backward(own, 1 / weight)), weight)
        means, variances, counts = gathered[:, 0], gathered[:, 1], gathered[:, 2].detach()
        total = counts.sum(0)
        shares = counts / total
        # Measured from the first rank's mean, so that equal means stay exactly equal.
        first = means[0].detach()
        mean = first + ((means - first) * shares).sum(0)
        distances = where(counts > 0, means - mean, 0)
        return mean, ((variances + distances * distances) * shares).sum(0), total
