"""What the tensors of one handler share."""

import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from cudnnwrap.base.cache import Cache, TwoQueueCache
from cudnnwrap.base.forking import process_lock, refuse_if_held_at_fork
from cudnnwrap.graph.fitting import fit_workspaces, program_bytes
from cudnnwrap.graph.ops.bounds_check import FAULT_FLAG, bad_index
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.saved_values import Needs
from cudnnwrap.graph.template import OpCompiler
from cudnnwrap.handler import Handler, current_handler
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Graph
from cudnnwrap.tensor.draw_counter import DrawCounter
from cudnnwrap.tensor.fault_flags import FaultFlags
from cudnnwrap.tensor.result_layouts import ResultLayouts

_starting = process_lock()


class Storage:
    """The memory of a tensor and its views. It may be a variable's, until that is written."""

    __slots__ = ("__weakref__", "borrowed", "buffer", "number")

    def __init__(self, buffer: Buffer, borrowed: bool = False, number: Any = None) -> None:
        self.buffer, self.borrowed = buffer, borrowed
        self.number = number
        """The Python number that it holds, if it is the cached operand for that number."""

    def stop_borrowing(self, handler: Handler) -> None:
        """If this is a variable's memory, moves to a copy, so that the variable can be written."""
        if self.borrowed:
            own = handler.allocate(self.buffer.nbytes)
            own.copy_from(self.buffer)
            self.buffer, self.borrowed = own, False


class TensorContext:
    """The compiled ops, the random state and the fault flag of one handler's tensors."""

    def __init__(self, handler: Handler) -> None:
        self.handler, self.runtime = handler, handler._runtime
        self.compiler = OpCompiler(handler)
        self.ops = TwoQueueCache[tuple[Any, Program]](limit=4096, brief_limit=48)
        """For each plain op that was called: the keys of the values it saves, and its program."""
        self.programs = TwoQueueCache[Program](limit=1024, brief_limit=48)
        """Those of `cw.update`."""
        self.derivative_needs = Cache[Needs](limit=1024)
        self.scalars = Cache[Any](limit=256)
        self.runtime.caches.add(self.scalars)
        self.layouts = ResultLayouts()
        self.caches = weakref.WeakSet[Any](
            [
                self.compiler,
                self.ops,
                self.programs,
                self.derivative_needs,
                self.scalars,
                self.layouts,
            ]
        )
        """Whatever holds memory only to save time; closing the handler clears it."""
        self.variables = weakref.WeakSet[Any]()
        self.captures: dict[int, weakref.WeakSet[Storage]] = {}
        """For each thread that is capturing, the values that it has taken from variables."""
        self.random_state: dict[str, Any] = {}
        self.draw_counter: DrawCounter | None = None
        """Made with the random state."""
        self.undo_enabled = False
        """Whether `cw.undo.enable` has been called for it."""
        with self.runtime.outside_capture():
            self.fault_flag = handler.buffer(np.zeros(FAULT_FLAG.shape, np.int64), FAULT_FLAG)
        """That of the first stream, and the only one unless streams are being ordered."""
        self.fault_flags = FaultFlags(handler, self.fault_flag)
        self._flag_block = self.fault_flag._allocation.block
        self.lock = self.runtime.lock
        """Held from reading a variable or gradient to writing what follows from it."""
        refuse_if_held_at_fork(self, "lock")
        self._may_have_faulted = False
        self._flag_on_host = (
            None if handler.info.asynchronous else self.fault_flag._host.data.cast("q")
        )
        self.runtime.raise_fault = partial(_raise_fault_if_alive, weakref.ref(self))

    def run(self, program: Program, inputs: Sequence[Buffer]) -> list[Buffer]:
        """Returns the buffers of the program's results."""
        flag = self.fault_flag
        if self.runtime._tracking_start is not None:
            flag = self.fault_flags.of_current_stream()
            if program.graph.assigned:
                self.fault_flags.take_over(inputs)
        try:
            results = program.run([*inputs, flag])
        except MemoryError as error:  # no step has run yet
            traceback.clear_frames(error.__traceback__)  # they hold the buffers of the results
            if not fit_workspaces(program, lambda: program_bytes(program)):
                raise
            results = program.run([*inputs, flag])
        if program.can_fault:
            self.check_after(program)
        return results

    def check_after(self, program: Program) -> None:
        """Raises if the program met a bad index. On a GPU that is put off until the next read."""
        if not program.can_fault:
            return
        if (flag := self._flag_on_host) is None:
            if self.runtime._tracking_start is None:
                self._flag_block.writes += 1  # the fast paths count only writes to variables
        elif flag[0] and not self.runtime.capturing:
            self._may_have_faulted = True
            self.raise_fault()

    def raise_fault(self, before: Buffer | None = None) -> None:
        """Raises, once, if a kernel has met a bad index. Variables can then be written again.

        With `before`, it ignores other streams on which that buffer's values do not depend.
        """
        if (flag := self._flag_on_host) is None:
            if fault := self.fault_flags.find(before):
                for variable in list(self.variables):  # the work went on, and may have added some
                    variable._gradient.tensor, variable._gradient.sources = None, ()
                raise bad_index(*fault, "; variables are as before, and gradients None")
        elif self._may_have_faulted:
            self._may_have_faulted, (code, index) = False, flag
            if code:
                flag[0] = flag[1] = 0
                raise bad_index(code, index)

    def before_capture(self) -> None:
        """Gives earlier values of variables their own memory, or a graph would do the copying."""
        with self.lock:
            for variable in list(self.variables):
                variable._stop_sharing()

    @contextmanager
    def copying_borrowed(self) -> Iterator[None]:
        """Ends a capture with copies for the views of variables, so that replays renew them too."""
        taken = self.captures[threading.get_ident()] = weakref.WeakSet[Storage]()
        try:
            yield
            with self.lock:
                for storage in list(taken):
                    storage.stop_borrowing(self.handler)
        finally:
            del self.captures[threading.get_ident()]

    def note_borrowed(self, storage: Storage) -> None:
        if (taken := self.captures.get(threading.get_ident())) is not None:
            taken.add(storage)

    def after_capture(self, graph: Graph) -> None:
        """Makes each replay do on the host what a write to a variable, or a check, needs there."""
        launch = graph._launch
        assert launch is not None
        written = {allocation.block for allocation in launch.writes}
        watchers = [
            x._watcher() for x in list(self.variables) if x._memory._allocation.block in written
        ]
        if self._flag_on_host is not None and self._flag_block in written:
            watchers.append(partial(setattr, self, "_may_have_faulted", True))
        launch.watchers = tuple(watchers)

    def close(self) -> None:
        for cache in list(self.caches):
            cache.clear()
        self.random_state.clear()
        self.draw_counter = None


def _raise_fault_if_alive(reference: weakref.ref[TensorContext], before: Buffer) -> None:
    if (context := reference()) is not None:
        context.raise_fault(before)


def current_context() -> TensorContext:
    return context_for(current_handler())


def context_for(handler: Handler) -> TensorContext:
    if handler._tensor_context is None:
        with _starting:
            handler._tensor_context = handler._tensor_context or TensorContext(handler)
    context: TensorContext = handler._tensor_context
    return context
