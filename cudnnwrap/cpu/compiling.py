"""Whether an operation runs on NumPy, or is worth the time that it takes to compile."""

import weakref
from collections.abc import Callable

from cudnnwrap.cpu.llvm import machine
from cudnnwrap.library.operation import Operation


class TieredCompiler:
    """Large operations are compiled at once, and small ones when a plan is to replay them."""

    def __init__(self) -> None:
        self.available = machine.available()
        self._compiled = weakref.WeakKeyDictionary[Operation, Callable[[], Operation | None]]()
        """For an operation on NumPy, what gives its compiled form."""

    def choose(
        self,
        large: bool,
        on_numpy: Callable[[], Operation],
        compiled: Callable[[], Operation | None],
    ) -> Operation:
        """Make one of the two forms. `compiled` gives None for what LLVM's code cannot do."""
        if self.available and large:
            return compiled() or on_numpy()
        operation = on_numpy()
        if self.available:
            self._compiled[operation] = compiled
        return operation

    def fastest(self, operation: Operation) -> Operation:
        """The compiled form of an operation that began on NumPy, if it has one."""
        compile = self._compiled.get(operation)
        compiled = compile() if compile else None
        if compiled is None:
            return operation
        self._compiled[operation] = lambda: compiled
        # The operation may have been renamed since, as gemv renames a matmul.
        compiled.describe(operation.name, operation.operands, len(operation.outputs))
        return compiled

    def close(self) -> None:
        self._compiled.clear()
