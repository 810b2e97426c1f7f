"""What to write for a class of PyTorch's that has another name here, or is a function."""

from typing import NoReturn

_INSTEAD = {
    "BCELoss": "the function cw.binary_cross_entropy",
    "BCEWithLogitsLoss": "the function cw.binary_cross_entropy_with_logits",
    "CTCLoss": "the function cw.ctc_loss",
    "CrossEntropyLoss": "the function cw.cross_entropy",
    "L1Loss": "the function cw.l1_loss",
    "MSELoss": "the function cw.mse_loss",
    "Module": "layers.Layer",
    "ModuleDict": "a dict of layers",
    "ModuleList": "layers.LayerList, or a list of layers",
    "NLLLoss": "the function cw.nll_loss",
    "Parameter": "cw.Variable",
    "ParameterList": "a list of cw.Variable",
    "ZeroPad2d": "cw.pad in a layers.Lambda",
}


def refuse_name(name: str) -> NoReturn:
    """The package's `__getattr__`."""
    remedy = f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""
    raise AttributeError(f"module 'layers' has no attribute {name!r}{remedy}")
