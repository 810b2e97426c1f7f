"""NCCL's communicators and collectives."""

from ctypes import POINTER, Structure, c_byte, c_char_p, c_int, c_size_t, c_void_p
from enum import IntEnum

from cudnnwrap.cuda.bindings.library import Library, SignatureTable


class NcclResult(IntEnum):
    InvalidUsage = 5


class NcclDataType(IntEnum):
    Uint8 = 1
    Int32 = 2
    Int64 = 4
    Float32 = 7
    Float64 = 8


class NcclRedOp(IntEnum):
    Sum = 0
    Max = 2
    Min = 3


class NcclUniqueId(Structure):
    _fields_ = (("internal", c_byte * 128),)


def explain(library: Library, status: int) -> str:
    texts = library.ncclGetErrorString(status), library.ncclGetLastError(None)
    return ": ".join(text.decode(errors="replace").strip() for text in texts if text)


_BUFFERS = c_void_p, c_void_p, c_size_t, c_int
"""The source, the destination, the number of elements and their type."""

TABLE = SignatureTable(
    name="nccl",
    header="nccl.h",
    calls={
        "ncclGetUniqueId": (POINTER(NcclUniqueId),),
        "ncclCommInitRank": (POINTER(c_void_p), c_int, NcclUniqueId, c_int),
        "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
        "ncclCommDestroy": (c_void_p,),
        "ncclAllReduce": (*_BUFFERS, c_int, c_void_p, c_void_p),
        "ncclBroadcast": (*_BUFFERS, c_int, c_void_p, c_void_p),
        "ncclAllGather": (*_BUFFERS, c_void_p, c_void_p),
    },
    queries={"ncclGetErrorString": (c_char_p, c_int), "ncclGetLastError": (c_char_p, c_void_p)},
    enums={NcclResult: "nccl", NcclDataType: "nccl", NcclRedOp: "nccl"},
    explain=explain,
    structs={NcclUniqueId: "ncclUniqueId"},
)
