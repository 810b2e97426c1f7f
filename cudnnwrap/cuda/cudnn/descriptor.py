"""Owned descriptors of cuDNN's graph API."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.bindings.cudnn import Attribute, Data, Kind, Type
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context, Owned

_MOST_KNOBS = 64

DATA = {
    DataType.FLOAT16: Data.HALF,
    DataType.BFLOAT16: Data.BFLOAT16,
    DataType.FLOAT32: Data.FLOAT,
    DataType.FLOAT64: Data.DOUBLE,
}
_ELEMENTS: dict[Type, Any] = {
    Type.HANDLE: ctypes.c_void_p,
    Type.VOID_PTR: ctypes.c_void_p,
    Type.BACKEND_DESCRIPTOR: ctypes.c_void_p,
    Type.INT64: ctypes.c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.BOOLEAN: ctypes.c_bool,
    Type.CHAR: ctypes.c_char,
}
"""Every other type is a C enum."""


class Descriptor(Owned):
    """A backend descriptor. It keeps the descriptors that it refers to."""

    def __init__(self, library: Library, kind: Kind, context: Context | None = None) -> None:
        value, destroy = ctypes.c_void_p(), library.cudnnBackendDestroyDescriptor
        library.cudnnBackendCreateDescriptor(kind, ctypes.byref(value))
        self.library = library
        self.parts: list[Owned] = []
        super().__init__(
            value.value, context.when_idle(destroy) if context else destroy, self.parts
        )

    def set(self, attribute: Attribute, type: Type, *values: Any) -> None:
        self.parts += [value for value in values if isinstance(value, Owned)]
        plain = [value.value if isinstance(value, Owned) else value for value in values]
        array = (_ELEMENTS.get(type, ctypes.c_int) * len(plain))(*plain)
        self.library.cudnnBackendSetAttribute(self, attribute, type, len(plain), array)

    def refer(self, attribute: Attribute, other: "Descriptor") -> None:
        self.set(attribute, Type.BACKEND_DESCRIPTOR, other)

    def finalize(self) -> "Descriptor":
        self.library.cudnnBackendFinalize(self)
        return self

    def get(self, attribute: Attribute, type: Type, most: int, given: Sequence[int] = ()) -> Any:
        array, count = (_ELEMENTS.get(type, ctypes.c_int) * most)(*given), ctypes.c_int64()
        self.library.cudnnBackendGetAttribute(self, attribute, type, most, count, array)
        return array[: min(count.value, most)]

    def related(self, attribute: Attribute, kind: Kind) -> list["Descriptor"]:
        """An attribute that holds descriptors: cuDNN fills in those that it is given."""
        count = ctypes.c_int64(_MOST_KNOBS if kind is Kind.KNOB_CHOICE_DESCRIPTOR else 1)
        if kind is Kind.ENGINECFG_DESCRIPTOR:
            ask = self.library.cudnnBackendGetAttribute
            ask(self, attribute, Type.BACKEND_DESCRIPTOR, 0, count, None)
        blanks = [Descriptor(self.library, kind) for _ in range(count.value)]
        for blank in blanks:
            blank.parts.append(self)
        given = [blank.value for blank in blanks]
        filled = self.get(attribute, Type.BACKEND_DESCRIPTOR, len(given), given) if given else []
        return blanks[: len(filled)]
