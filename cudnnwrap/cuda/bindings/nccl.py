"""NCCL's communicators and collectives."""

from ctypes import POINTER, Structure, c_byte, c_char_p, c_int, c_size_t, c_void_p
from enum import IntEnum

from cudnnwrap.cuda.bindings.library import Library, Table


class Result(IntEnum):
    InvalidUsage = 5


class Type(IntEnum):
    Uint8 = 1
    Int32 = 2
    Int64 = 4
    Float32 = 7
    Float64 = 8


class Reduction(IntEnum):
    Sum = 0
    Max = 2
    Min = 3


class UniqueId(Structure):
    _fields_ = (("internal", c_byte * 128),)


def explain(library: Library, status: int) -> str:
    texts = library.ncclGetErrorString(status), library.ncclGetLastError(None)
    return ": ".join(text.decode(errors="replace").strip() for text in texts if text)


_BUFFERS = c_void_p, c_void_p, c_size_t, c_int
"""From where, to where, how many elements, of which type."""

TABLE = Table(
    name="nccl",
    header="nccl.h",
    calls={
        "ncclGetUniqueId": (POINTER(UniqueId),),
        "ncclCommInitRank": (POINTER(c_void_p), c_int, UniqueId, c_int),
        "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
        "ncclCommDestroy": (c_void_p,),
        "ncclAllReduce": (*_BUFFERS, c_int, c_void_p, c_void_p),
        "ncclBroadcast": (*_BUFFERS, c_int, c_void_p, c_void_p),
        "ncclAllGather": (*_BUFFERS, c_void_p, c_void_p),
    },
    queries={"ncclGetErrorString": (c_char_p, c_int), "ncclGetLastError": (c_char_p, c_void_p)},
    enums={Result: "nccl", Type: "nccl", Reduction: "nccl"},
    explain=explain,
    structs={UniqueId: "ncclUniqueId"},
)
