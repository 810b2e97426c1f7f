"""Export to ONNX. It needs the extra `onnx`, which is loaded on first use."""

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cudnnwrap.base.errors import ArgumentTypeError, MissingLibraryError
from cudnnwrap.onnx.graph import ExportError
from cudnnwrap.tensor.tensor import Tensor

__all__ = ["ExportError", "export"]


def export(
    path: str | os.PathLike[str],
    function: Callable[..., Any],
    *examples: Any,
    keywords: Mapping[str, Any] | None = None,
    batch_axis: int | Sequence[int | None] | None = 0,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    weights: Mapping[str, Tensor] | None = None,
    metadata: Mapping[str, str] | None = None,
    reset: Callable[[], object] | None = None,
) -> list[Path]:
    """Writes a function of tensors as an ONNX file that takes any batch size.

    The function is recorded at about a dozen batch sizes, and computes nothing. For a network, use
    `layers.export_onnx`.

    Args:
        path: the file, which is replaced whole or not at all. Missing folders are made, and only
            an ONNX file is replaced.
        function: it returns tensors, alone or in tuples, lists and dicts.
        *examples: its arguments. Each tensor or array in them becomes an input of that shape and
            type, and anything else is a constant.
        keywords: further examples, which it is given by name.
        batch_axis: the inputs' axis that is left free. An input that lacks it, or has another
            length there than the first, keeps its shape. Or a list with an axis or None for each
            input; or None, for a file that takes only the examples' shapes.
        input_names: one for each input. By default they are named as the function's parameters.
        output_names: one for each output. By default they are a dict's keys, or else `output`, or
            `output_0`, `output_1` and so on.
        weights: the variables that the function uses, by the names that their initializers get.
        metadata: texts to store in the file, by their keys.
        reset: is called after each recording, to undo what the function has stored, such as a
            cached tensor.

    Returns:
        The files that were written: `path`, and `path.data` with the weights if they exceed 2 GB.

    Raises:
        ExportError: if an op has no translation, or the ops depend on the batch size in a way that
            the file cannot follow.

    Example:
        >>> import tempfile
        >>> def flat_softmax(x):
        ...     return cw.softmax(x.reshape(len(x), -1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     files = cw.onnx.export(f"{folder}/f.onnx", flat_softmax, cw.ones((1, 2, 3)))
        >>> [file.name for file in files]
        ['f.onnx']
    """
    if not isinstance(path, str | os.PathLike) or not callable(function):
        raise ArgumentTypeError(
            "export takes a path, a function and its examples; "
            f"got {type(path).__name__} and {type(function).__name__}"
        )
    try:
        importlib.import_module("onnx")
    except ImportError as error:
        raise MissingLibraryError(
            f"export needs the package onnx ({error}); install the `onnx` extra"
        ) from error
    from cudnnwrap.onnx import exporter  # noqa: PLC0415 (it imports the extra)

    return exporter.export(
        Path(path),
        function,
        examples,
        keywords or {},
        batch_axis,
        input_names,
        output_names,
        weights or {},
        metadata or {},
        reset or (lambda: None),
    )
