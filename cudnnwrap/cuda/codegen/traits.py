"""The properties of a kernel on which several choices of its form depend."""

from cudnnwrap.base.sizes import Size
from cudnnwrap.ir.kernel import Kernel


def is_exact(kernel: Kernel) -> bool:
    """Whether all of its extents, strides and sizes of operands are constants."""
    numbers = [*kernel.shape, *(operand.nbytes for operand in kernel.operands)]
    numbers += [stride for x in kernel.accesses for stride in x.strides + x.gathered]
    return Size not in map(type, numbers)


def reduces_rows(kernel: Kernel) -> bool:
    """Whether the innermost axis is reduced."""
    return bool(kernel.reduced and kernel.reduced >> len(kernel.shape) - 1)


def function_calls(kernel: Kernel) -> int:
    """How many functions such as `exp` a reduction's loop calls."""
    return sum(
        x.detail[0] == "exp_rest"
        if x.op == "reduce"
        else x.op == "apply" and x.detail.calls_function and bool(x.axes & kernel.reduced)
        for x in kernel.expressions
    )
