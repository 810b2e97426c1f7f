"""From a function and its examples to a file: the steps of `export`, and its arguments."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError
from cudnnwrap.onnx import files
from cudnnwrap.onnx.batch_axis import Extents, with_free_batch
from cudnnwrap.onnx.graph import ExportError
from cudnnwrap.onnx.model import Port, build_model
from cudnnwrap.onnx.recording import ExampleInput, Recording
from cudnnwrap.onnx.thresholds import with_thresholds
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.jit.keys import positional_names
from cudnnwrap.tensor.tensor import Tensor, context_of

BATCH = "batch"
"""The name of the free axis."""


def export(
    path: Path,
    function: Callable[..., Any],
    examples: Sequence[Any],
    keywords: Mapping[str, Any],
    batch_axis: int | Sequence[int | None] | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    weights: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    reset: Callable[[], object],
) -> list[Path]:
    """`cw.onnx.export`, which explains the arguments."""
    path = files.target(path)
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise ArgumentTypeError("metadata maps strings to strings; use json.dumps for other values")
    leaves: list[Any] = []
    structure = tree.flatten((tuple(examples), dict(keywords)), leaves)
    is_input = [isinstance(x, Tensor | np.ndarray) for x in leaves]
    given = [x for x, wanted in zip(leaves, is_input) if wanted]
    arguments, size = _arguments(given, batch_axis)
    context = context_of([*given, *weights.values()])

    def on_tensors(*tensors: Tensor) -> Any:
        rest = iter(tensors)
        filled = (next(rest) if wanted else x for x, wanted in zip(leaves, is_input))
        args, kwargs = tree.rebuild(structure, filled)
        return function(*args, **kwargs)

    def record(size: int) -> Recording:
        try:
            return Recording(context, on_tensors, arguments, size)
        finally:
            reset()

    try:
        example, thresholds = with_thresholds(
            lambda: Recording(context, on_tensors, arguments, size)
        )
        example.require_no_state()
    finally:
        reset()
    graph, shapes = example.graph, list[Extents](example.output_shapes)
    batched = [(at, x.batch_axis) for at, x in enumerate(arguments) if x.batch_axis is not None]
    if batched:
        graph, shapes = with_free_batch(example, record, thresholds, *batched[0])

    taken = set(weights)
    usual = _argument_names(function, structure, len(examples))
    inputs = _names("input_names", input_names, usual, is_input, taken)
    usual = _leaf_names(example.structure, "output", uses_keys=True)
    outputs = _names("output_names", output_names, usual, example.is_output, taken)
    model = build_model(
        graph,
        [
            Port(name, [BATCH if at == x.batch_axis else n for at, n in enumerate(x.shape)])
            for name, x in zip(inputs, arguments)
        ],
        [
            Port(name, [n if isinstance(n, int) else n.text(BATCH) for n in shape])
            for name, shape in zip(outputs, shapes)
        ],
        weights,
    )
    for key, value in metadata.items():
        model.proto.metadata_props.add(key=key, value=value)
    return files.write(model, path)


def _arguments(
    examples: Sequence[Any], batch_axis: int | Sequence[int | None] | None
) -> tuple[list[ExampleInput], int]:
    """The inputs of the file, and the examples' batch size."""
    if not examples:
        raise ArgumentTypeError("export needs an example of each input, as a tensor or an array")
    is_each = isinstance(batch_axis, Sequence)
    wanted = batch_axis if isinstance(batch_axis, Sequence) else [batch_axis] * len(examples)
    if len(wanted) != len(examples):
        raise ArgumentError(f"batch_axis has {len(wanted)} entries for {len(examples)} inputs")
    arguments, size = [], None
    for x, axis in zip(examples, wanted):
        if (dtype := DataType.of(x.dtype)).is_complex:
            raise ExportError("ONNX has no arithmetic on complex numbers, so no input can have any")
        if axis is not None:
            exists = -x.ndim <= integer(axis, "batch_axis") < x.ndim
            if exists and size in (None, x.shape[axis]):
                size, axis = x.shape[axis], axis % x.ndim
            elif is_each:
                reason = f"does not have the batch size, {size}" if exists else "does not exist"
                raise ArgumentError(f"batch_axis: axis {axis} of shape {x.shape} {reason}")
            else:
                axis = None
        arguments.append(ExampleInput(x.shape, dtype, axis))
    if size == 0:
        raise ArgumentError("the example batch is empty; give it one sample or more")
    if size is None and not is_each and batch_axis not in (None, 0):
        raise ArgumentError(f"batch_axis: no input has an axis {batch_axis}")
    return arguments, size or 1


def _leaf_names(structure: tree.Structure, name: str, uses_keys: bool = False) -> Iterator[str]:
    """Such as `x_0` and `x_mask`. With `uses_keys`, the items of a dict are named by key alone."""
    if structure is None:
        yield name
        return
    kind, keys, children = structure
    keys = keys or getattr(kind, "_fields", None)
    for key, child in zip(keys or range(len(children)), children):
        is_name = uses_keys and isinstance(key, str) and key
        yield from _leaf_names(child, str(key) if is_name else f"{name}_{key}")


def _argument_names(function: Callable[..., Any], structure: Any, count: int) -> Iterator[str]:
    """The name of each leaf of the arguments, by the function's parameters."""
    names = positional_names(function)
    names += [f"input_{at}" if count > 1 else "input" for at in range(len(names), count)]
    (_, _, positional), by_keyword = structure[2]
    for name, child in zip(names, positional):
        yield from _leaf_names(child, name)
    yield from _leaf_names(by_keyword, "input", uses_keys=True)


def _names(
    option: str,
    given: Sequence[str] | None,
    usual: Iterator[str],
    is_tensor: Sequence[bool],
    taken: set[str],
) -> list[str]:
    """The names of the inputs or the outputs, which are added to `taken`."""
    names = [name for name, wanted in zip(usual, is_tensor) if wanted]
    if given is None:
        for at in range(len(names)):
            while names[at] in taken:
                names[at] += "_"
            taken.add(names[at])
        return names
    if isinstance(given, str) or not all(isinstance(name, str) and name for name in given):
        raise ArgumentTypeError(
            f"{option} must be a list of strings that are not empty; got {given!r}"
        )
    if len(given) != len(names):
        raise ArgumentError(f"{option} needs a name for each of {names}; got {given!r}")
    for name, count in Counter(given).items():
        if count > 1 or name in taken:
            raise ArgumentError(f"{option}: another input, output or weight is named {name!r} too")
    taken.update(given)
    return list(given)
