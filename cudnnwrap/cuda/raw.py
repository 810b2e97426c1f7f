"""A user's own CUDA C, with typed and checked arguments."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cudnnwrap.base.arguments import Ints, converted, integer, integers
from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, LibraryError
from cudnnwrap.cuda.bindings.driver import NOT_FOUND
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.module import Module, pack
from cudnnwrap.cuda.nvrtc import Nvrtc
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.raw import Parameter, RawKernel
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

# The limits of a launch on every GPU.
_LARGEST_GRID = 2**31 - 1, 65535, 65535
_LARGEST_BLOCK = 1024, 1024, 64
_MOST_THREADS = 1024
_MOST_SHARED_BYTES = 48 << 10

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
    """C++ that compiles only if the kernel has the declared parameters."""
    signature = f"cw_parameters::of<decltype({name})>"
    claims = {f"{signature}::count == {len(parameters)}": f"{len(parameters)} parameters"}
    for position, parameter in enumerate(parameters):
        dtype = parameter.dtype if isinstance(parameter, TensorDescriptor) else parameter
        c_type = _HALVES.get(dtype, C_TYPES[dtype])
        if isinstance(parameter, TensorDescriptor):
            c_type += "*"
        claims[f"{signature}::has<{position}, {c_type}>::value"] = (
            f"{c_type} as parameter {position}"
        )
    return "".join(
        f'static_assert({claim}, "declared for {name}: {text}");\n'
        for claim, text in claims.items()
    )


class CudaRawKernel(RawKernel):
    def __init__(
        self,
        runtime: Runtime,
        context: Context,
        compiler: Nvrtc,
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
        if any(
            getattr(p, "dtype", p) in (DataType.COMPLEX64, DataType.COMPLEX128) for p in parameters
        ):
            raise ArgumentTypeError("describe complex memory as pairs of floats for a raw kernel")
        self._operations = Cache[Operation](limit=64)
        super().__init__(name, parameters)
        self._runtime = runtime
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
            if error.status != NOT_FOUND:
                raise
            raise ArgumentError(
                f'{name} must be declared extern "C" __global__ ({error})'
            ) from None

    def prepare(
        self, *numbers: Any, grid: Ints, block: Ints, shared_bytes: int = 0, outputs: int = 1
    ) -> Operation:
        scalars = [(n, p) for n, p in enumerate(self.parameters) if isinstance(p, DataType)]
        if len(numbers) != len(scalars):
            raise ArgumentTypeError(f"{self.name} takes {len(scalars)} numbers; got {len(numbers)}")
        bits = {n: _bits(x, p, f"{self.name}: argument {n}") for x, (n, p) in zip(numbers, scalars)}
        blocks = _extents(grid, "grid", _LARGEST_GRID)
        threads = _extents(block, "block", _LARGEST_BLOCK)
        if math.prod(threads) > _MOST_THREADS:
            raise ArgumentError(f"a block has at most {_MOST_THREADS} threads; got {block}")
        shared_bytes = integer(shared_bytes, "shared_bytes", 0, _MOST_SHARED_BYTES + 1)
        outputs = integer(outputs, "outputs", 0, len(self.parameters) - len(scalars) + 1)
        launch = partial(self._module.launch, self._function, blocks, threads, shared_bytes)
        key = *bits.values(), blocks, threads, shared_bytes, outputs
        return self._operations.get(
            key,
            lambda: _RawOperation(self._runtime, self.name, self.parameters, bits, outputs, launch),
        )


class _RawOperation(Operation):
    default_beta, in_place, method = None, True, "CUDA C"

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        parameters: Sequence[Parameter],
        bits: dict[int, int],
        outputs: int,
        launch: Callable[..., None],
    ) -> None:
        pointers = {n: p for n, p in enumerate(parameters) if isinstance(p, TensorDescriptor)}
        super().__init__(runtime, name, {f"argument {n}": p for n, p in pointers.items()}, outputs)
        self._pointers, self._bits, self._launch = pointers, bits, launch

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        bits = self._bits | {
            position: buffer.address + layout.origin * layout.dtype.itemsize
            for buffer, (position, layout) in zip(buffers, self._pointers.items())
        }
        return partial(self._launch, pack([value for _, value in sorted(bits.items())]))


def _bits(value: Any, dtype: DataType, role: str) -> int:
    """The bits of a number in `dtype`, as they are passed to a kernel."""
    try:
        if isinstance(value, Buffer) or (array := converted(value, dtype)).shape:
            raise ArgumentTypeError(f"got {type(value).__name__}")
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{role} must be one {dtype} number: {error}") from None
    return int.from_bytes(array.tobytes(), "little")


def _extents(given: Ints, name: str, limits: tuple[int, ...]) -> tuple[int, ...]:
    """Check a grid or a block, and give it three dimensions."""
    extents = integers(given, name, least=1)
    if not 1 <= len(extents) <= 3 or any(n > most for n, most in zip(extents, limits)):
        raise ArgumentError(f"{name} is one to three sizes, of at most {limits}; got {given}")
    return (*extents, 1, 1)[:3]
