"""All families of the legacy API, as one provider."""

from cudnnwrap.cuda.cudnn.legacy.arithmetic import ArithmeticCalls
from cudnnwrap.cuda.cudnn.legacy.dropout import DropoutCalls
from cudnnwrap.cuda.cudnn.legacy.layers import LayerCalls
from cudnnwrap.cuda.cudnn.legacy.spatial_transformer import SpatialTransformerCalls


class LegacyCalls(ArithmeticCalls, DropoutCalls, LayerCalls, SpatialTransformerCalls):
    """The implementations of calls on cuDNN's legacy functions."""
