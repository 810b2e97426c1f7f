"""Random values. Each draw is a function of the seed, a counter and the element's index.

Seed and counter are variables, so a jitted function draws afresh at each call, and both
backends draw the same. The ranks of a job share that state, and each draws values of its own.
"""

from typing import Any

from cudnnwrap.base.arguments import Ints, converted, integer, integers, number
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError, StateError
from cudnnwrap.graph.composed.basic import floating
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.elementwise import positions
from cudnnwrap.handler import Handler, current_handler
from cudnnwrap.ir.formulas import random as formulas
from cudnnwrap.runtime.ranks import current_ranks
from cudnnwrap.tensor.context import TensorContext, context_for, current_context
from cudnnwrap.tensor.modes import modes, setting
from cudnnwrap.tensor.tensor import Tensor, as_scalar, as_tensor, context_of, run
from cudnnwrap.tensor.variable import Variable, update

_DRAWS_OF_A_RANK = 1 << 44


def random_state(handler: Handler | None = None) -> dict[str, Variable]:
    """The "seed" and the "counter" of a handler, by default the current one."""
    context = context_for(handler or current_handler())
    with context.lock, setting("tracer", None):
        if not context.random_state:
            for name, value in (("seed", context.handler.seed), ("counter", 0)):
                context.random_state[name] = Variable(value, handler=context.handler)
    return dict(context.random_state)


def seed(value: int) -> None:
    """Restart the current handler's random values, initial weights included, from `value`."""
    if modes.tracer is not None:
        raise StateError("seed() cannot be called while jit records; call it before")
    handler = current_handler()
    handler.seed = integer(value, "seed", least=0, below=1 << 63)
    handler.curand.seed(handler.seed)
    handler.cudnn.seed(handler.seed)
    for variable, start in zip(random_state(handler).values(), (handler.seed, 0)):
        variable.assign(start)


def _draw(context: TensorContext, function: Any, *operands: Any, **options: Any) -> Tensor:
    key, counter = random_state(context.handler).values()
    rank = current_ranks().rank
    with context.lock:
        own = counter + rank * _DRAWS_OF_A_RANK if rank else counter
        result = run(function, key.detach(), own.detach(), *operands, **options)
        if result.is_symbolic:
            raise StateError("a graph of placeholders cannot draw afresh at each call; use cw.jit")
        update(_next, [counter])
    return result


def _next(counter: Node) -> Any:
    return counter + 1


def _indices(shape: Shape) -> Node:
    return positions(shape, range(len(shape)), DataType.INT64)


def _values(key: Node, counter: Node, *, formula: Any, shape: Shape, dtype: DataType) -> Any:
    return formula(key, counter, _indices(shape), dtype)


def _sample(formula: Any, shape: Ints, dtype: Any) -> Tensor:
    if not (dtype := DataType.of(dtype)).is_float:
        raise ArgumentTypeError(f"{formula.__name__} draws floating-point values; got {dtype}")
    shape = integers(shape, "shape", least=0)
    return _draw(current_context(), _values, formula=formula, shape=shape, dtype=dtype)


def uniform(
    shape: Ints = (), low: float = 0.0, high: float = 1.0, dtype: Any = DataType.FLOAT32
) -> Tensor:
    """Values spread evenly from `low` to below `high`."""
    low, high = number(low, "low"), number(high, "high", least=low)
    values = _sample(formulas.uniform, shape, dtype)
    return values if (low, high) == (0, 1) else formulas.spread(values, low, high)


def normal(
    shape: Ints = (), mean: float = 0.0, std: float = 1.0, dtype: Any = DataType.FLOAT32
) -> Tensor:
    """Fresh at each call, jitted or not. The shape comes first; `mean` and `std` are numbers."""
    mean, std = number(mean, "mean"), number(std, "std", least=0)
    values = _sample(formulas.normal, shape, dtype)
    return values if (mean, std) == (0, 1) else values * std + mean


def randint(
    low: int, high: int | None = None, shape: Ints = (), dtype: Any = DataType.INT64
) -> Tensor:
    """Integers from `low` to below `high`, or from 0 to below `low`. They span at most 2**48."""
    low, high = (0, low) if high is None else (low, high)
    low, context, dtype = integer(low, "low"), current_context(), DataType.of(dtype)
    span = integer(high, "high", least=low + 1, below=low + (1 << 48) + 1) - low
    converted([low, low + span - 1], dtype)
    numbers = [as_scalar(x, context, DataType.INT64) for x in (low, span)]
    return _draw(context, _integers, *numbers, shape=integers(shape, "shape", least=0), dtype=dtype)


def _integers(
    key: Node, counter: Node, low: Node, span: Node, *, shape: Shape, dtype: DataType
) -> Any:
    return (formulas.below(key, counter, _indices(shape), span) + low).astype(dtype)


def dropout(input: Any, p: float = 0.5, training: bool = True) -> Tensor:
    """In training, zeroes each value with probability `p` and scales the rest by 1 / (1 - p)."""
    x, p = as_tensor(input, context_of([input])), number(p, "p", 0, 1)
    return _draw(x._context, _dropout, x, p=p) if training and p else x


def _dropout(key: Node, counter: Node, x: Node, *, p: float) -> Node:
    return formulas.masked(floating(x), formulas.kept(key, counter, _indices(x.shape), p), p)
