"""The public functions that are also methods of a tensor, which is then their first argument."""

from cudnnwrap.tensor import function_methods
from cudnnwrap.tensor.functions import (
    activation,
    along_axis,
    cumulative,
    elementwise,
    matrices,
    sorting,
    ufuncs,
)


class MethodList:
    """A class, so that type checkers bind each function as Python does."""

    abs = ufuncs.abs
    angle = ufuncs.angle
    arccos = ufuncs.arccos
    arccosh = ufuncs.arccosh
    arcsin = ufuncs.arcsin
    arcsinh = ufuncs.arcsinh
    arctan = ufuncs.arctan
    arctanh = ufuncs.arctanh
    ceil = ufuncs.ceil
    cos = ufuncs.cos
    cosh = ufuncs.cosh
    erf = ufuncs.erf
    exp = ufuncs.exp
    exp2 = ufuncs.exp2
    expm1 = ufuncs.expm1
    floor = ufuncs.floor
    log = ufuncs.log
    log1p = ufuncs.log1p
    log2 = ufuncs.log2
    log10 = ufuncs.log10
    maximum = ufuncs.maximum
    minimum = ufuncs.minimum
    pow = ufuncs.power
    sigmoid = ufuncs.sigmoid
    sign = ufuncs.sign
    sin = ufuncs.sin
    sinh = ufuncs.sinh
    sqrt = ufuncs.sqrt
    tan = ufuncs.tan
    tanh = ufuncs.tanh
    trunc = ufuncs.trunc

    clip = elementwise.clip
    isfinite = elementwise.isfinite
    isinf = elementwise.isinf
    isnan = elementwise.isnan
    nan_to_num = elementwise.nan_to_num
    reciprocal = elementwise.reciprocal
    round = elementwise.round
    rsqrt = elementwise.rsqrt
    square = elementwise.square

    log_softmax = activation.log_softmax
    relu = activation.relu
    softmax = activation.softmax

    argsort = sorting.argsort
    sort = sorting.sort
    topk = sorting.topk

    cumprod = cumulative.cumprod

    diagonal = matrices.diagonal
    trace = matrices.trace
    tril = matrices.tril
    triu = matrices.triu

    gather = along_axis.gather
    index_add = along_axis.index_add
    scatter_add = along_axis.scatter_add


for _name, _function in vars(MethodList).items():
    if not _name.startswith("_"):
        setattr(function_methods.FunctionMethods, _name, _function)
