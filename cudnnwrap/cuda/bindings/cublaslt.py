"""cuBLASLt: matrix products."""

from ctypes import (
    POINTER,
    Structure,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from enum import IntEnum

from cudnnwrap.cuda.bindings.library import Library, Table


class Data(IntEnum):
    R_32F = 0
    R_64F = 1
    R_16F = 2
    R_16BF = 14


class Compute(IntEnum):
    COMPUTE_32F = 68
    COMPUTE_64F = 70
    COMPUTE_32F_FAST_TF32 = 77


class Transpose(IntEnum):
    N = 0
    T = 1


class Reduction(IntEnum):
    COMPUTE_TYPE = 2


class LayoutAttribute(IntEnum):
    BATCH_COUNT = 5
    STRIDED_BATCH_OFFSET = 6


class MatmulAttribute(IntEnum):
    TRANSA = 3
    TRANSB = 4
    EPILOGUE = 7
    BIAS_POINTER = 8


class Epilogue(IntEnum):
    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = 6
    GELU = 32
    GELU_BIAS = 36


class Preference(IntEnum):
    MAX_WORKSPACE_BYTES = 1
    REDUCTION_SCHEME_MASK = 3
    MIN_ALIGNMENT_A_BYTES = 5
    MIN_ALIGNMENT_B_BYTES = 6
    MIN_ALIGNMENT_C_BYTES = 7
    MIN_ALIGNMENT_D_BYTES = 8


class Algorithm(Structure):
    _fields_ = (("data", c_uint64 * 8),)


class HeuristicResult(Structure):
    _fields_ = (
        ("algo", Algorithm),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


def _explain(library: Library, status: int) -> str:
    name, text = library.cublasLtGetStatusName(status), library.cublasLtGetStatusString(status)
    return f"{name.decode()} ({text.decode()})"


_SET_ATTRIBUTE = (c_void_p, c_int, c_void_p, c_size_t)

TABLE = Table(
    name="cublasLt",
    header="cublasLt.h",
    calls={
        "cublasLtCreate": (POINTER(c_void_p),),
        "cublasLtDestroy": (c_void_p,),
        "cublasLtMatrixLayoutCreate": (POINTER(c_void_p), c_int, c_uint64, c_uint64, c_int64),
        "cublasLtMatrixLayoutDestroy": (c_void_p,),
        "cublasLtMatrixLayoutSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulDescCreate": (POINTER(c_void_p), c_int, c_int),
        "cublasLtMatmulDescDestroy": (c_void_p,),
        "cublasLtMatmulDescSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulPreferenceCreate": (POINTER(c_void_p),),
        "cublasLtMatmulPreferenceDestroy": (c_void_p,),
        "cublasLtMatmulPreferenceSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulAlgoGetHeuristic": (
            *[c_void_p] * 7,  # handle, operation, the layouts of A, B, C and D, preference
            c_int,
            POINTER(HeuristicResult),
            POINTER(c_int),
        ),
        "cublasLtMatmul": (
            *[c_void_p] * 12,  # handle, operation, alpha, A, B, beta, C, D, each with its layout
            POINTER(Algorithm),
            c_void_p,
            c_size_t,
            c_void_p,
        ),
    },
    queries={
        "cublasLtGetVersion": (c_size_t,),
        "cublasLtGetStatusName": (c_char_p, c_int),
        "cublasLtGetStatusString": (c_char_p, c_int),
    },
    enums={
        Data: "CUDA_",
        Compute: "CUBLAS_",
        Transpose: "CUBLAS_OP_",
        Reduction: "CUBLASLT_REDUCTION_SCHEME_",
        LayoutAttribute: "CUBLASLT_MATRIX_LAYOUT_",
        MatmulAttribute: "CUBLASLT_MATMUL_DESC_",
        Epilogue: "CUBLASLT_EPILOGUE_",
        Preference: "CUBLASLT_MATMUL_PREF_",
    },
    structs={
        Algorithm: "cublasLtMatmulAlgo_t",
        HeuristicResult: "cublasLtMatmulHeuristicResult_t",
    },
    explain=_explain,
)
