"""A user's own CUDA C, with typed and checked arguments."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from cudnnwrap.core.arguments import Ints, converted, integer, integers
from cudnnwrap.core.buffer import Buffer, require_buffer
from cudnnwrap.core.descriptors import TensorDescriptor
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import ArgumentError, ArgumentTypeError, LibraryError
from cudnnwrap.core.runtime import Runtime, Work
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.module import Module, pack
from cudnnwrap.cuda.nvrtc import Compiler
from cudnnwrap.cuda.source import C_TYPES

Parameter = TensorDescriptor | DataType

_GRID, _BLOCK, _THREADS, _SHARED_BYTES = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024, 48 << 10

# The compiler itself compares the declared parameters with the kernel's.
_TRAITS = """
struct __half; struct __nv_bfloat16;
namespace cw_parameters {
template <class T> struct plain { typedef T type; };
template <class T> struct plain<const T> : plain<T> {};
template <class T> struct plain<T*> { typedef typename plain<T>::type* type; };
template <> struct plain<long> { typedef long long type; };
template <class A, class B> struct same { static const bool value = false; };
template <class A> struct same<A, A> { static const bool value = true; };
template <int N, class... T> struct nth { typedef void type; };
template <int N, class H, class... T> struct nth<N, H, T...> : nth<N - 1, T...> {};
template <class H, class... T> struct nth<0, H, T...> : plain<H> {};
template <class F> struct of;
template <class... T> struct of<void(T...)> {
  static const int count = sizeof...(T);
  template <int N, class W> struct has : same<typename nth<N, T...>::type, W> {};
};
}
"""
_HALVES = {DataType.FLOAT16: "__half", DataType.BFLOAT16: "__nv_bfloat16"}


def _assertions(name: str, parameters: Sequence[Parameter]) -> str:
    signature = f"cw_parameters::of<decltype({name})>"
    claims = {f"{signature}::count == {len(parameters)}": f"{len(parameters)} parameters"}
    for position, parameter in enumerate(parameters):
        pointer = isinstance(parameter, TensorDescriptor)
        dtype = parameter.dtype if isinstance(parameter, TensorDescriptor) else parameter
        c_type = _HALVES.get(dtype, C_TYPES[dtype]) + "*" * pointer
        claims[f"{signature}::has<{position}, {c_type}>::value"] = (
            f"{c_type} as parameter {position}"
        )
    return "".join(
        f'static_assert({claim}, "declared for {name}: {text}");\n'
        for claim, text in claims.items()
    )


class RawKernel:
    """`kernel(*buffers_and_numbers, grid=, block=)`. Every buffer counts as written."""

    def __init__(
        self,
        runtime: Runtime,
        context: Context,
        compiler: Compiler,
        source: str,
        name: str,
        parameters: Sequence[Parameter],
    ) -> None:
        if not (
            isinstance(source, str)
            and isinstance(name, str)
            and re.fullmatch(r"[A-Za-z_]\w*", name, re.A)
        ):
            raise ArgumentError(
                f"raw takes CUDA C as text, and a kernel's name in it; got {name!r}"
            )
        if not isinstance(parameters, (list, tuple)) or not all(
            isinstance(p, Parameter) for p in parameters
        ):
            raise ArgumentTypeError(
                f"parameters must be a list of TensorDescriptors and DataTypes; got {parameters!r}"
            )
        self._runtime, self.name, self.parameters = runtime, name, tuple(parameters)
        try:
            image = compiler.compile(source + _TRAITS + _assertions(name, parameters))
        except LibraryError as error:
            if wrong := re.search(r'failed with "(declared for .*)"', str(error)):
                raise ArgumentTypeError(f"the source differs from what is {wrong[1]}") from None
            raise
        self._module = Module(context, image)
        try:
            self._function = self._module.function(name)
        except LibraryError as error:
            raise ArgumentError(
                f'{name} must be declared extern "C" __global__ ({error})'
            ) from None

    def __call__(self, *arguments: Any, grid: Ints, block: Ints, shared_bytes: int = 0) -> None:
        if len(arguments) != len(self.parameters):
            raise ArgumentTypeError(
                f"{self.name} takes {len(self.parameters)} arguments; got {len(arguments)}"
            )
        words, leases = [], []
        for position, (argument, parameter) in enumerate(zip(arguments, self.parameters)):
            role = f"{self.name}: argument {position}"
            if isinstance(parameter, DataType):
                words.append(_word(argument, parameter, role))
                continue
            leases.append(require_buffer(argument, self._runtime, parameter.nbytes, role))
            if argument.address % parameter.alignment:
                raise ArgumentError(f"{role} does not start at a multiple of {parameter.alignment}")
            words.append(argument.address + parameter.origin * parameter.dtype.itemsize)
        blocks, threads = _extents(grid, "grid", _GRID), _extents(block, "block", _BLOCK)
        if math.prod(threads) > _THREADS:
            raise ArgumentError(f"a block has at most {_THREADS} threads; got {block}")
        shared_bytes = integer(shared_bytes, "shared_bytes", 0, _SHARED_BYTES + 1)
        launch = partial(
            self._module.launch, self._function, blocks, threads, shared_bytes, pack(words)
        )
        reads = [lease for lease in leases if lease.block.read_only]
        Work(self._runtime, launch, reads, [lease for lease in leases if lease not in reads])()


def _word(value: Any, dtype: DataType, role: str) -> int:
    try:
        if isinstance(value, Buffer) or (array := converted(value, dtype)).shape:
            raise ArgumentTypeError(f"got {type(value).__name__}")
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{role} must be one {dtype} number: {error}") from None
    return int.from_bytes(array.tobytes(), "little")


def _extents(given: Ints, name: str, limits: tuple[int, ...]) -> tuple[int, ...]:
    extents = integers(given, name, least=1)
    if not 1 <= len(extents) <= 3 or any(n > most for n, most in zip(extents, limits)):
        raise ArgumentError(f"{name} is one to three sizes, of at most {limits}; got {given}")
    return (*extents, 1, 1)[:3]
