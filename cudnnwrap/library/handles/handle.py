"""What the handles share."""

from collections.abc import Callable, Hashable

from cudnnwrap.base.cache import Cache
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.composite import Generated
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime


class Handle:
    """Prepares the operations of one library, and keeps the recent ones."""

    def __init__(self, runtime: Runtime, loop: Callable[[Kernel], Operation]) -> None:
        self._runtime, self._prepare_kernel = runtime, loop
        self._prepared = Cache[Operation](limit=1024)

    def _prepare(self, problem: Hashable, make: Callable[[], Operation]) -> Operation:
        with self._runtime.lock:
            self._runtime.check_open()
            return self._prepared.get(problem, make)

    def _call(self, call: CallSpec) -> Operation:
        return self._prepare(call, lambda: self._native(call) or self._generated(call))

    def _native(self, call: CallSpec) -> Operation | None:
        """The library's own way to do a call, where it has one."""
        return None

    def _generated(self, call: CallSpec, state: Buffer | None = None) -> Operation:
        return Generated(self._runtime, call, self._prepare_kernel, state)

    def close(self) -> None:
        self._prepared.clear()
