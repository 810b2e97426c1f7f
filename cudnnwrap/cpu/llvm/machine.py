"""The processor, and compiling for it with llvmlite."""

import ctypes
import functools
import importlib
import os
import threading
import weakref
from contextlib import suppress
from typing import Any

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.disk_cache import DiskCache
from cudnnwrap.base.errors import ArgumentError
from cudnnwrap.base.executor import uninterrupted
from cudnnwrap.base.lifetime import Finalizer

_BEYOND_AVX512 = "avx512bf16", "avx512fp16", "avx10", "avxneconvert", "amx"
_LEFT_OUT = {"": (), "avx512": _BEYOND_AVX512, "avx2": (*_BEYOND_AVX512, "avx512", "evex512")}
"""For each value of CUDNNWRAP_MAX_CPU_ISA, how the names of the features start that it forbids."""


def available() -> bool:
    """Whether a recent llvmlite is installed and may be used."""
    if os.name != "posix" or os.environ.get("CUDNNWRAP_NUMPY_ONLY"):
        return False
    try:
        version = importlib.import_module("llvmlite").__version__
    except ImportError:
        return False
    return tuple(map(int, version.split(".")[:2])) >= (0, 45)


class Compiled:
    """A function's machine code at `address`, which lives as long as this does."""

    def __init__(self, engine: Any, name: str, dropped: list[Any]) -> None:
        self.address = int(engine.get_function_address(name))
        self._finalizer = Finalizer(functools.partial(dropped.append, engine))


class Machine:
    """This processor's vector registers, and the compiler for it with its caches.

    Every call into llvmlite is `uninterrupted`: a Ctrl-C there would free an object twice.
    """

    def __init__(self, max_isa: str = "") -> None:
        if max_isa not in _LEFT_OUT:
            raise ArgumentError(
                f"CUDNNWRAP_MAX_CPU_ISA must be avx2 or avx512, or unset; got {max_isa!r}"
            )
        self._llvm = llvm = importlib.import_module("llvmlite.binding")
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        features.update({name: False for name in features if name.startswith(_LEFT_OUT[max_isa])})
        self._target = {"cpu": llvm.get_host_cpu_name(), "features": features.flatten()}
        is_x86 = "sse2" in features
        self.vector_bytes = 64 if features.get("avx512vl") else 32 if features.get("avx2") else 16
        self.registers = 16 if is_x86 and self.vector_bytes < 64 else 32
        self.has_float16 = bool(features.get("f16c")) or not is_x86
        self._has_avx512bf16 = bool(features.get("avx512bf16"))
        self.pause = "llvm.x86.sse2.pause" if is_x86 else None
        self._libmvec = None
        with suppress(OSError):
            self._libmvec = ctypes.CDLL("libmvec.so.1") if is_x86 else None
        self._disk = DiskCache("loops", llvm.llvm_version_info, self._target)
        self._compiled, self._lock = Cache[Compiled](limit=256), threading.Lock()
        self._in_use = weakref.WeakValueDictionary[str, Compiled]()
        """By its source, all code that is still loaded, also if `_compiled` has evicted it."""
        self._symbols: set[str] = set()
        self._dropped: list[Any] = []
        """Engines whose code is no longer used. The next load frees them."""
        # A child that is forked while another thread compiles would inherit a held lock.
        lock, unlock = self._lock.acquire, self._lock.release
        os.register_at_fork(before=lock, after_in_parent=unlock, after_in_child=unlock)

    @property
    def has_bfloat16(self) -> bool:
        """Whether it has dot products of bfloat16, and rounds to that type in one instruction."""
        return self._has_avx512bf16 and self.vector_bytes == 64

    def vector_function(self, name: str, arity: int, itemsize: int) -> str | None:
        """glibc's version of a function of libm for a whole register, if there is one."""
        extension = {16: "b", 32: "d", 64: "e"}[self.vector_bytes]
        symbol = f"_ZGV{extension}N{self.vector_bytes // itemsize}{'v' * arity}_{name}"
        if (function := getattr(self._libmvec, symbol, None)) is None:
            return None
        if symbol not in self._symbols:
            uninterrupted(self._add_symbol, symbol, ctypes.cast(function, ctypes.c_void_p).value)
        return symbol

    def _add_symbol(self, symbol: str, address: int | None) -> None:
        with self._lock:
            self._llvm.add_symbol(symbol, address)
            self._symbols.add(symbol)

    def compile(self, source: str, name: str) -> Compiled:
        """The function of that name in a module's source."""
        return self._compiled.find(source) or uninterrupted(self._compile, source, name)

    def _compile(self, source: str, name: str) -> Compiled:
        with self._lock:
            while self._dropped:
                self._dropped.pop().close()
            code = self._in_use[source] = self._in_use.get(source) or self._load(source, name)
            return self._compiled.put(source, code)

    def _target_machine(self) -> Any:
        return self._llvm.Target.from_default_triple().create_target_machine(
            **self._target, jit=True
        )

    def _load(self, source: str, name: str) -> Compiled:
        llvm, image = self._llvm, self._disk.get(source, lambda: self._image(source))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(image))
        engine.finalize_object()
        return Compiled(engine, name, self._dropped)

    def _image(self, source: str) -> bytes:
        """Optimizes the module, and returns it as an object file."""
        llvm, target = self._llvm, self._target_machine()
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = target.triple, str(target.target_data)
            module.verify()
            # The source is vectorized already, so the slower passes would gain nothing.
            options = llvm.create_pipeline_tuning_options(speed_level=1)
            options.loop_vectorization = options.loop_interleaving = False
            builder = llvm.create_pass_builder(target, options)
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            with suppress(AttributeError):  # llvmlite's own close() misses this, and leaks 60 kB
                llvm.NewPassManager._dispose(passes)
                passes.detach()
            return bytes(target.emit_object(module))


@functools.cache
def machine() -> Machine:
    return uninterrupted(Machine, os.environ.get("CUDNNWRAP_MAX_CPU_ISA", "").lower())
