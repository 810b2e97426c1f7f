"""Makes and consumes DLPack capsules.

NumPy does both, on arrays that only claim to be on the host and are never read. The true device and
type are patched into the capsule. That leaves the deleters, which may run on any thread and at
exit, to NumPy's C code.
"""

import ctypes
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import ALIGNMENT, Array, TensorDescriptor, dense, strided
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError

Device = tuple[int, int]
CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLDeviceType
_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
_VERSIONED_HEADER_BYTES = 32  # version, context, deleter, flags


class _DLTensor(ctypes.Structure):
    """The leading fields of DLPack's struct, up to the type's code."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> _DLTensor:
    name = _capsule_name(capsule)
    skip = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    return _DLTensor.from_address(_capsule_pointer(capsule, name) + skip)


@dataclass(frozen=True)
class Region:
    """A tensor at an address, which stays valid for as long as `owner` lives."""

    address: int
    """Of its lowest byte."""
    descriptor: TensorDescriptor
    read_only: bool
    owner: object = field(repr=False)

    @classmethod
    def of(cls, interface: dict[str, Any], dtype: DataType, owner: object) -> "Region":
        """Read NumPy's array interface, or CUDA's, which has the same form."""
        (first, read_only), shape = interface["data"], tuple(interface["shape"])
        byte_strides = interface.get("strides") or ()
        if any(number % dtype.itemsize for number in (first, *byte_strides)):
            raise ArgumentError(f"these {dtype} values are not aligned in memory; copy them first")
        strides = (
            tuple(step // dtype.itemsize for step in byte_strides) or dense(shape, dtype).strides
        )
        address = first - strided(shape, dtype, strides).origin * dtype.itemsize
        alignment = math.gcd(address, ALIGNMENT)
        return cls(address, strided(shape, dtype, strides, alignment), bool(read_only), owner)

    def interface(self) -> dict[str, Any]:
        """Return the dict of `__array_interface__` and of `__cuda_array_interface__`."""
        layout, size = self.descriptor, self.descriptor.dtype.itemsize
        return {
            "data": (self.address + layout.origin * size, self.read_only),
            "shape": layout.shape,
            "strides": tuple(stride * size for stride in layout.strides),
            "typestr": layout.dtype.dtype.str,
            "version": 3,
        }

    def as_array(self, dtype: Any) -> Array:
        """Return a NumPy array at this address, which must not be read if that is a GPU's."""
        interface = {**self.interface(), "typestr": np.dtype(dtype).str}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))

    def capsule(self, device: Device, max_version: tuple[int, int] | None) -> Any:
        dtype = self.descriptor.dtype
        bfloat = dtype is DataType.BFLOAT16
        capsule = self.as_array(np.uint16 if bfloat else dtype).__dlpack__(max_version=max_version)
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = device
        tensor.code = _BFLOAT if bfloat else tensor.code
        return capsule


def consume(producer: Any, stream: int | None) -> Region:
    """Return the memory of anything with `__dlpack__`, ready for use on `stream`."""
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # from before DLPack 1.0
        capsule = producer.__dlpack__(stream=stream)
    tensor = _tensor_in(capsule)
    original = tensor.device_type, tensor.code
    tensor.device_type, tensor.code = CPU, _UNSIGNED if tensor.code == _BFLOAT else tensor.code
    try:
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    finally:
        tensor.device_type, tensor.code = original
    dtype = DataType.BFLOAT16 if original[1] == _BFLOAT else DataType.of(array.dtype)
    interface = dict(array.__array_interface__)
    if _capsule_name(capsule) == b"used_dltensor":  # no read-only flag, so NumPy assumed one
        interface["data"] = interface["data"][0], False
    # The array's base owns the memory. The array itself would read a GPU's memory if printed.
    return Region.of(interface, dtype, array.base)
