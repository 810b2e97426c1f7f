"""`h.cudnn`: all families of methods, and fused graphs, which join them."""

from collections.abc import Iterator

from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.calls.convolution import Convolution
from cudnnwrap.library.calls.fused import FusedCall
from cudnnwrap.library.calls.fused_product import ProductFuser
from cudnnwrap.library.fused.builder import FusedGraph
from cudnnwrap.library.fused.pieces import in_pieces
from cudnnwrap.library.handles.cudnn.activation import ActivationMethods
from cudnnwrap.library.handles.cudnn.arithmetic import ArithmeticMethods
from cudnnwrap.library.handles.cudnn.attention import AttentionMethods
from cudnnwrap.library.handles.cudnn.convolution import ConvolutionMethods
from cudnnwrap.library.handles.cudnn.dropout import DropoutMethods
from cudnnwrap.library.handles.cudnn.norms import NormMethods
from cudnnwrap.library.handles.cudnn.pooling import PoolingMethods
from cudnnwrap.library.handles.cudnn.sequences import SequenceMethods
from cudnnwrap.library.handles.cudnn.spatial_transformer import SpatialTransformerMethods
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.ranking import fused_and_unfused, move_to_front


class Cudnn(
    ActivationMethods,
    ArithmeticMethods,
    AttentionMethods,
    ConvolutionMethods,
    DropoutMethods,
    NormMethods,
    PoolingMethods,
    SequenceMethods,
    SpatialTransformerMethods,
):
    """cuDNN's calls. Each method checks and plans one, and returns it as an `Operation`.

    A backward call takes the same descriptors as its forward call. In the lists of buffers, `dx`
    is the gradient of `x`, and has its descriptor. Data is float16, bfloat16, float32 or float64,
    in NCHW or NHWC. A call takes `alpha=` and `beta=` unless it says otherwise.

    The recurrent calls and the CTC loss take neither. Their batch of sequences has the shape
    (steps, batch, features). It is row-major, or batch-major: the `transpose(1, 0, 2)` of a
    row-major descriptor. Their buffers in brackets are only an LSTM's.
    """

    epilogues: tuple[ActivationMode, ...] = ()
    """The activations that a convolution may do itself after a bias; any other is a second pass."""
    fused_products: ProductFuser | None = None
    """On a device that generates its own products, what a compiled graph may ask of them."""
    _internal = "convolution", "epilogues", "fused_products"

    @property
    def handle(self) -> int:
        """The `cudnnHandle_t` as an integer, for use within `Handler.enqueue`; 0 on the CPU."""
        return self._exposed(self._native_handle)

    def graph(self) -> FusedGraph:
        """Start a graph of your own, of convolutions, products, norms and elementwise functions.

        Example:
            >>> g = cw.current_handler().cudnn.graph()
            >>> x = g.input(cw.TensorDescriptor((8, 10)))
            >>> g.build(x - x.mean(axis=1))
            <fused_graph(x0: float32[8, 10], y0: float32[8, 10])>
        """
        self._runtime.check_open()
        return FusedGraph(self._prepare)

    def _candidates(self, call: CallSpec) -> Iterator[Operation]:
        found = super()._candidates(call)
        if isinstance(call, Convolution) and call.activation:
            unfused = self._in_two_passes(call, call.activation)
            found = fused_and_unfused(found, unfused, grouped=call.settings.groups > 1)
        elif isinstance(call, FusedCall):
            pieces = in_pieces(call, self._prepare_part, self._prepare_kernel)
            inner = [each for each, _ in call.calls if isinstance(each, Convolution)]
            grouped = any(each.settings.groups > 1 for each in inner)
            found = fused_and_unfused(found, pieces, grouped)
        return move_to_front(lambda each: not each.last_resort, found)
