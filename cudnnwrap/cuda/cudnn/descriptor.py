"""The descriptors of cuDNN's graph API, which NVIDIA calls backend descriptors."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.bindings.cudnn import (
    AttributeName,
    AttributeType,
    CudnnDataType,
    DescriptorType,
)
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.ownership import NativeObject

DATA_TYPES = {
    DataType.FLOAT16: CudnnDataType.HALF,
    DataType.BFLOAT16: CudnnDataType.BFLOAT16,
    DataType.FLOAT32: CudnnDataType.FLOAT,
    DataType.FLOAT64: CudnnDataType.DOUBLE,
}
_ELEMENTS: dict[AttributeType, Any] = {
    AttributeType.HANDLE: ctypes.c_void_p,
    AttributeType.VOID_PTR: ctypes.c_void_p,
    AttributeType.BACKEND_DESCRIPTOR: ctypes.c_void_p,
    AttributeType.INT64: ctypes.c_int64,
    AttributeType.FLOAT: ctypes.c_float,
    AttributeType.DOUBLE: ctypes.c_double,
    AttributeType.BOOLEAN: ctypes.c_bool,
    AttributeType.CHAR: ctypes.c_char,
}
"""The C type of an attribute's elements. Every type that is not listed is a C enum."""


class BackendDescriptor(NativeObject):
    """Owns a cudnnBackendDescriptor_t, and keeps alive the descriptors that it refers to.

    With a `context`, it is destroyed only once the GPU has finished the work that may use it.
    """

    def __init__(
        self, library: Library, kind: DescriptorType, context: Context | None = None
    ) -> None:
        value, destroy = ctypes.c_void_p(), library.cudnnBackendDestroyDescriptor
        library.cudnnBackendCreateDescriptor(kind, ctypes.byref(value))
        self.library = library
        self.parts: list[NativeObject] = []
        super().__init__(
            value.value, context.waiting_destructor(destroy) if context else destroy, self.parts
        )

    def set(self, attribute: AttributeName, type: AttributeType, *values: Any) -> None:
        self.parts += [value for value in values if isinstance(value, NativeObject)]
        plain = [value.value if isinstance(value, NativeObject) else value for value in values]
        array = (_ELEMENTS.get(type, ctypes.c_int) * len(plain))(*plain)
        self.library.cudnnBackendSetAttribute(self, attribute, type, len(plain), array)

    def refer(self, attribute: AttributeName, other: "BackendDescriptor") -> None:
        """Set an attribute that holds one descriptor."""
        self.set(attribute, AttributeType.BACKEND_DESCRIPTOR, other)

    def finalize(self) -> "BackendDescriptor":
        self.library.cudnnBackendFinalize(self)
        return self

    def get(
        self,
        attribute: AttributeName,
        type: AttributeType,
        most: int,
        given: Sequence[int] = (),
    ) -> Any:
        """Read up to `most` elements of an attribute into an array that starts as `given`."""
        array, count = (_ELEMENTS.get(type, ctypes.c_int) * most)(*given), ctypes.c_int64()
        self.library.cudnnBackendGetAttribute(self, attribute, type, most, count, array)
        return array[: min(count.value, most)]

    def count(self, attribute: AttributeName) -> int:
        """How many descriptors an attribute holds. cuDNN tells that of the heuristics' results."""
        count, ask = ctypes.c_int64(), self.library.cudnnBackendGetAttribute
        ask(self, attribute, AttributeType.BACKEND_DESCRIPTOR, 0, count, None)
        return count.value

    def related(
        self, attribute: AttributeName, kind: DescriptorType, most: int = 1
    ) -> list["BackendDescriptor"]:
        """Read up to `most` descriptors of an attribute, by giving cuDNN blank ones to fill in."""
        blanks = [BackendDescriptor(self.library, kind) for _ in range(most)]
        for blank in blanks:
            blank.parts.append(self)
        given = [blank.value for blank in blanks]
        filled = self.get(attribute, AttributeType.BACKEND_DESCRIPTOR, most, given) if most else []
        return blanks[: len(filled)]
