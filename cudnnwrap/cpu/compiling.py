"""Whether an operation runs on NumPy, or is worth the moment that it takes to compile."""

import functools
import weakref
from collections.abc import Callable

from cudnnwrap.cpu.llvm import machine
from cudnnwrap.library.operation import Operation


class Compiling:
    """Large operations are compiled, and small ones once a plan is to replay them."""

    def __init__(self) -> None:
        self.available = machine.available()
        self._compiled = weakref.WeakKeyDictionary[Operation, Callable[[], Operation | None]]()

    def choose(
        self, large: bool, plain: Callable[[], Operation], compiled: Callable[[], Operation | None]
    ) -> Operation:
        if self.available and large:
            return compiled() or plain()
        operation = plain()
        if self.available:
            self._compiled[operation] = functools.cache(compiled)
        return operation

    def fastest(self, operation: Operation) -> Operation:
        if operation not in self._compiled or not (compiled := self._compiled[operation]()):
            return operation
        compiled.describe(operation.name, operation.operands, len(operation.outputs))  # as gemv's
        return compiled

    def close(self) -> None:
        self._compiled.clear()
