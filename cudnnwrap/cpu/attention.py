"""Attention on the CPU: a compiled routine each way, or else blocks of queries on NumPy."""

import math
from collections.abc import Iterator

from cudnnwrap.base.descriptors import TensorDescriptor, strided
from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.compiling import TieredCompiler
from cudnnwrap.cpu.llvm import attention_routines as routines
from cudnnwrap.cpu.llvm.thread_pool import count_parts
from cudnnwrap.cpu.llvm.words import can_load
from cudnnwrap.cpu.operation import CompiledOperation
from cudnnwrap.library.attention.blocks import in_blocks
from cudnnwrap.library.attention.pipeline import AttentionPipeline
from cudnnwrap.library.calls.attention import (
    HEADS,
    LENGTH,
    WIDTH,
    AttentionBackward,
    AttentionCall,
)
from cudnnwrap.library.calls.places import Place
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.cublas import Cublas
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation

_WORTH_A_PART = 1 << 19
"""The multiplications that repay handing work to another thread."""
_MOST_SPLITS = 4
"""Each split of the queries costs a copy of dk and dv."""
_AXES = 5
"""A routine takes strides for copies, and then for the four axes."""


class CpuAttention:
    def __init__(self, compiler: TieredCompiler, kernels: Kernels, cublas: Cublas) -> None:
        self._compiler, self._kernels, self._cublas = compiler, kernels, cublas

    @implements(AttentionCall)
    def _attention(self, call: AttentionCall) -> Iterator[Operation]:
        if self._compiler.available and can_load(call.q.dtype):
            yield _Tiled(call, self._kernels)
        yield in_blocks(call, self._kernels, self._cublas)


class _Tiled(AttentionPipeline):
    """The routine, and a kernel after it for each gradient that must be summed or rounded."""

    def __init__(self, call: AttentionCall, kernels: Kernels) -> None:
        super().__init__(kernels, call, "compiled tiles")
        self._call, self._dtype = call, call.q.dtype.widened
        (batch, heads, queries, keys), key_heads = call.scores, call.k.shape[HEADS]
        form = routines.Form(
            call.scoring, call.q.dtype, call.q.shape[WIDTH], call.v.shape[WIDTH], ()
        )
        blocks = -(-queries // routines.QUERIES_PER_BLOCK)
        # Even one query takes a whole vector.
        work = batch * heads * max(queries, form.lanes) * keys * (form.width + form.value_width)
        places, sums = dict(self.places), {}
        places["lse"] = places["lse"].reshape(batch, heads, queries, 1)
        if isinstance(call, AttentionBackward):
            useful = count_parts(threads.count(), work, _WORTH_A_PART)
            splits = min(-(-useful // (batch * key_heads)), blocks, _MOST_SPLITS)
            parts = count_parts(batch * key_heads * splits, work, _WORTH_A_PART)
            if splits > 1 or call.q.dtype.is_half:
                for name in ("dk", "dv"):
                    sums[name] = self.temporary((splits, *places[name].shape), self._dtype)
            if call.bias_gradient:
                parts = min(parts, threads.count())
                sums["dbias"] = self._bias_sums(parts, splits)
            routine = routines.backward
        else:
            splits, parts = 1, count_parts(batch * heads * blocks, work, _WORTH_A_PART)
            routine = routines.forward
        places |= sums
        per_thread = sum(map(math.prod, form.scratch(routine is routines.backward).values()))
        places["scratch"] = self.temporary((threads.count() * per_thread,), self._dtype)
        layouts = {name: place.layout for name, place in places.items()}
        form = form._replace(operands=tuple(_kind(*each) for each in layouts.items()))
        numbers = [*routines.Sizes(batch, key_heads, heads // key_heads, queries, keys, splits)]
        for x in layouts.values():
            strides = [0 if extent == 1 else step for extent, step in zip(x.shape, x.strides)]
            numbers += [x.origin, *[0] * (_AXES - x.ndim), *strides]
        compiled = routine(parts, numbers, [], form)
        self.add(CompiledOperation(self.runtime, call.name, layouts, compiled), *places.values())
        for name, copies in sums.items():
            self.copy(copies, _with_axis_for_copies(self.places[name]))

    def _bias_sums(self, parts: int, splits: int) -> Place:
        """Zeros to which the routine adds. If parts would share an element, each has a copy."""
        shape, scores = self.places["dbias"].shape, self._call.scores
        is_shared = shape[:LENGTH] != scores[:LENGTH] or (splits > 1 and shape[LENGTH] == 1)
        copies = parts if is_shared else 1
        return self.clear(self.temporary((copies, *shape[:WIDTH], scores[WIDTH]), self._dtype))


def _kind(name: str, x: TensorDescriptor) -> tuple[str, DataType, bool]:
    """For `Form.operands`. A last axis of one element is contiguous, unless it is broadcast."""
    return name, x.dtype, name != "bias" if x.shape[-1] == 1 else x.strides[-1] == 1


def _with_axis_for_copies(place: Place) -> Place:
    x = place.layout
    layout = strided((1, *x.shape), x.dtype, (x.size, *x.strides), x.alignment)
    return Place(place.buffer, layout, place.offset)
