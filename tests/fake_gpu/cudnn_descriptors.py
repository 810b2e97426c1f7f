"""The descriptors of cuDNN's plain calls: the real ones, noted in the ledger."""

from ctypes import POINTER, byref, c_double, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace

from tests.fake_gpu.cudnn_graph import BAD_PARAM, DTYPES, NOT_SUPPORTED
from tests.fake_gpu.cudnn_tensor import Tensor
from tests.fake_gpu.layers import Activation, Lrn
from tests.fake_gpu.ledger import Refused, require
from tests.fake_gpu.library import Library, entry
from tests.fake_gpu.pooling import Pooling

_MOST_DIMENSIONS = 8
_INTS = POINTER(c_int)


def _label(kind: str) -> str:
    return f"cudnn {kind.lower()} descriptor"


def _lifetime(kind: str) -> tuple:
    @entry(POINTER(c_void_p))
    def create(self, result):
        if status := self._original(f"cudnnCreate{kind}Descriptor")(result):
            raise Refused(status)
        self._ledger.add(_label(kind), SimpleNamespace(set=False), result[0], on_host=True)

    @entry(c_void_p)
    def destroy(self, address):
        self._ledger.remove(_label(kind), address, BAD_PARAM)
        return self._original(f"cudnnDestroy{kind}Descriptor")(address)

    return create, destroy


def _setter(kind: str, name: str, *parameters: type, completes: bool = True):
    @entry(c_void_p, *parameters)
    def set_values(self, address, *values):
        notes = self._notes_on(kind, address)
        if status := self._original(name)(address, *values):
            raise Refused(status)
        notes.set |= completes

    return set_values


class Descriptors(Library):
    cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor = _lifetime("Tensor")
    cudnnCreateActivationDescriptor, cudnnDestroyActivationDescriptor = _lifetime("Activation")
    cudnnCreatePoolingDescriptor, cudnnDestroyPoolingDescriptor = _lifetime("Pooling")
    cudnnCreateLRNDescriptor, cudnnDestroyLRNDescriptor = _lifetime("LRN")
    cudnnCreateDropoutDescriptor, cudnnDestroyDropoutDescriptor = _lifetime("Dropout")

    cudnnSetTensorNdDescriptor = _setter(
        "Tensor", "cudnnSetTensorNdDescriptor", c_int, c_int, _INTS, _INTS
    )
    cudnnSetActivationDescriptor = _setter(
        "Activation", "cudnnSetActivationDescriptor", c_int, c_int, c_double
    )
    cudnnSetActivationDescriptorSwishBeta = _setter(
        "Activation", "cudnnSetActivationDescriptorSwishBeta", c_double, completes=False
    )
    cudnnSetPoolingNdDescriptor = _setter(
        "Pooling", "cudnnSetPoolingNdDescriptor", c_int, c_int, c_int, _INTS, _INTS, _INTS
    )
    cudnnSetLRNDescriptor = _setter(
        "LRN", "cudnnSetLRNDescriptor", c_uint, c_double, c_double, c_double
    )

    @entry(c_void_p, POINTER(c_size_t))
    def cudnnDropoutGetReserveSpaceSize(self, tensor, result):
        self._settings("Tensor", tensor)
        return self._original("cudnnDropoutGetReserveSpaceSize")(tensor, result)

    def _notes_on(self, kind: str, address: int | None) -> SimpleNamespace:
        return self._ledger.get(_label(kind), address, BAD_PARAM)

    def _settings(self, kind: str, address: int | None) -> SimpleNamespace:
        notes = self._notes_on(kind, address)
        require(notes.set, BAD_PARAM, f"this {_label(kind)} was never set")
        return notes

    def _read(self, kind: str, getter: str, address: int | None, *arguments: object) -> list:
        """The values that a real getter puts in those `arguments` which are types."""
        self._settings(kind, address)
        given = [a() if isinstance(a, type) else a for a in arguments]
        pointers = [a if isinstance(a, int) else byref(a) for a in given]
        if status := getattr(self._real, getter)(c_void_p(address), *pointers):
            raise RuntimeError(f"{getter} fails with status {status}")
        return [a.value if hasattr(a, "value") else a[:] for a in given if not isinstance(a, int)]

    def _tensor(self, name: str, address: int | None, pointer: int | None) -> Tensor:
        wanted = _MOST_DIMENSIONS, c_int, c_int, *[c_int * _MOST_DIMENSIONS] * 2
        data, rank, *sizes = self._read("Tensor", "cudnnGetTensorNdDescriptor", address, *wanted)
        require(data in DTYPES, NOT_SUPPORTED, f"the fake GPU lacks the type of {name}, {data}")
        return Tensor(name, pointer, DTYPES[data], *(tuple(each[:rank]) for each in sizes))

    def _activation(self, address: int | None) -> Activation:
        getter = "cudnnGetActivationDescriptor"
        settings = self._read("Activation", getter, address, c_int, c_int, c_double)
        beta = self._read("Activation", f"{getter}SwishBeta", address, c_double)
        return Activation(*settings, *beta)

    def _pooling(self, address: int | None) -> Pooling:
        room = _MOST_DIMENSIONS - 2
        wanted = room, c_int, c_int, c_int, *[c_int * room] * 3
        values = self._read("Pooling", "cudnnGetPoolingNdDescriptor", address, *wanted)
        mode, keeps_nan, rank, *sizes = values
        return Pooling(mode, keeps_nan, *(each[:rank] for each in sizes))

    def _lrn(self, address: int | None, tensor: Tensor) -> Lrn:
        size, *values = self._read("LRN", "cudnnGetLRNDescriptor", address, c_uint, *[c_double] * 3)
        # The header says that the parameters are cast to the type of the tensor.
        return Lrn(size, *(float(tensor.dtype.type(value)) for value in values))
