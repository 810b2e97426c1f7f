"""The grid generator and the sampler of cuDNN's legacy API."""

from collections.abc import Iterator

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import (
    NumericalNote,
    TensorFormat,
)
from cudnnwrap.cuda.bindings.cudnn import (
    CudnnSamplerType,
)
from cudnnwrap.cuda.cudnn.descriptor import DATA_TYPES
from cudnnwrap.cuda.cudnn.legacy.base import LegacyBase, LegacyCall, ints, supported
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.library.calls.spatial_transformer import (
    GridGeneratorCall,
    GridGeneratorForward,
    SamplerBackward,
    SamplerForward,
)
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.operation import Operation

_MOST_SAMPLED_CHANNELS = 1024
"""The sampler's backward call refuses more."""


class SpatialTransformerCalls(LegacyBase):
    def _transformer(
        self, call: GridGeneratorCall | SamplerForward | SamplerBackward, channels: int
    ) -> NativeObject | None:
        """None where cuDNN has no such transformer, or might compute coordinates in float16."""
        settings, grid = call.settings, call.grid
        plain = settings.align_corners and len(settings.size) == 2 and not grid.dtype.is_half
        fits = max(grid.shape) <= self._most_samples
        if not (plain and fits and supported(*call.operands.values())):
            return None
        transformer, shape = self._descriptor("SpatialTransformer"), (grid.shape[0], channels)
        self.core.cudnnSetSpatialTransformerNdDescriptor(
            transformer,
            CudnnSamplerType.BILINEAR,
            DATA_TYPES[grid.dtype],
            4,
            ints(shape + settings.size),
        )
        return transformer

    @implements(GridGeneratorCall)
    def _grid_generator(self, call: GridGeneratorCall) -> Iterator[Operation]:
        # cuDNN does not say where in -1 to 1 an axis of one pixel is.
        if call.theta.format is not TensorFormat.NCHW or 1 in call.settings.size:
            return
        if transformer := self._transformer(call, channels=1):
            direction = "Forward" if isinstance(call, GridGeneratorForward) else "Backward"
            function = f"cudnnSpatialTfGridGenerator{direction}"
            operation = LegacyCall(self, call, function, transformer, *call.operands)
            operation.takes_scaling = lambda alpha, beta: (alpha, beta) == (1, 0)
            yield operation

    @implements(SamplerForward, SamplerBackward)
    def _sampler(self, call: SamplerForward | SamplerBackward) -> Iterator[Operation]:
        channels, row_major = call.x.shape[1], tuple(range(call.x.ndim))
        is_nchw = call.x.is_dense_in(row_major) and call.y.is_dense_in(row_major)
        if channels > _MOST_SAMPLED_CHANNELS or not is_nchw:
            return
        if not (transformer := self._transformer(call, channels)):
            return
        x, y = (self._tensor(dense(d.shape, d.dtype)) for d in (call.x, call.y))
        if isinstance(call, SamplerForward):
            rest = ["alpha", x, "x", "grid", "beta", y, "y"]
            yield LegacyCall(self, call, "cudnnSpatialTfSamplerForward", transformer, *rest)
        elif not self.runtime.options.deterministic:
            rest = ["alpha", x, "x", "beta", x, "dx", "alpha", y, "dy", "grid", "beta", "dgrid"]
            operation = LegacyCall(self, call, "cudnnSpatialTfSamplerBackward", transformer, *rest)
            operation.notes = frozenset({NumericalNote.NONDETERMINISTIC})
            yield operation
