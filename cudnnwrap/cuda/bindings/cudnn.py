"""cuDNN 9: the handle, the graph API, and the legacy API."""

from ctypes import (
    POINTER,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint,
    c_ulonglong,
    c_void_p,
    create_string_buffer,
)
from enum import IntEnum

from cudnnwrap.cuda.bindings.library import Library, SignatureTable


class CudnnStatus(IntEnum):
    """A multiple of 1000 also names the category of the statuses after it."""

    BAD_PARAM_MISALIGNED_POINTER = 2003
    NOT_SUPPORTED = 3000
    INTERNAL_ERROR_COMPILATION_FAILED = 4001
    INTERNAL_ERROR_HOST_ALLOCATION_FAILED = 4003
    INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004
    INTERNAL_ERROR_BAD_LAUNCH_PARAM = 4005


class CudnnDataType(IntEnum):
    FLOAT = 0
    DOUBLE = 1
    HALF = 2
    INT8 = 3
    INT32 = 4
    UINT8 = 6
    BFLOAT16 = 9
    INT64 = 10
    BOOLEAN = 11
    FP8_E4M3 = 12
    FP8_E5M2 = 13


class CudnnConvolutionMode(IntEnum):
    CONVOLUTION = 0
    CROSS_CORRELATION = 1


class BackendHeurMode(IntEnum):
    FALLBACK = 2
    A = 3


class BackendNumericalNote(IntEnum):
    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    REDUCED_PRECISION_REDUCTION = 2
    FFT = 3
    NONDETERMINISTIC = 4
    WINOGRAD = 5
    WINOGRAD_TILE_4x4 = 6
    WINOGRAD_TILE_6x6 = 7
    WINOGRAD_TILE_13x13 = 8
    STRICT_NAN_PROP = 9
    FULL_PRECISION_MATH = 10  # no engine has it before cuDNN 9.29


class CudnnNanPropagation(IntEnum):
    NOT_PROPAGATE_NAN = 0
    PROPAGATE_NAN = 1


class CudnnActivationMode(IntEnum):
    SIGMOID = 0
    RELU = 1
    TANH = 2
    CLIPPED_RELU = 3
    ELU = 4
    SWISH = 6


class CudnnPointwiseMode(IntEnum):
    ADD = 0
    MUL = 1
    MIN = 2
    MAX = 3
    SQRT = 4
    DIV = 6
    POW = 8
    SUB = 9
    ABS = 10
    CEIL = 11
    COS = 12
    EXP = 13
    FLOOR = 14
    LOG = 15
    NEG = 16
    RSQRT = 17
    SIN = 18
    TAN = 19
    ERF = 20
    IDENTITY = 21
    RECIPROCAL = 22
    RELU_FWD = 100
    TANH_FWD = 101
    SIGMOID_FWD = 102
    ELU_FWD = 103
    GELU_FWD = 104
    SOFTPLUS_FWD = 105
    SWISH_FWD = 106
    GELU_APPROX_TANH_FWD = 107
    CMP_EQ = 300
    CMP_NEQ = 301
    CMP_GT = 302
    CMP_GE = 303
    CMP_LT = 304
    CMP_LE = 305
    LOGICAL_AND = 400
    LOGICAL_OR = 401
    LOGICAL_NOT = 402
    GEN_INDEX = 501
    BINARY_SELECT = 601


class CudnnReduceTensorOp(IntEnum):
    ADD = 0
    MUL = 1
    MIN = 2
    MAX = 3
    AMAX = 4
    AVG = 5
    NORM1 = 6
    NORM2 = 7
    MUL_NO_ZEROS = 8


class BackendNormMode(IntEnum):
    LAYER_NORM = 0
    INSTANCE_NORM = 1
    RMS_NORM = 4


class BackendNormFwdPhase(IntEnum):
    INFERENCE = 0
    TRAINING = 1


class RngDistribution(IntEnum):
    BERNOULLI = 0


class CudnnPoolingMode(IntEnum):
    AVERAGE_COUNT_INCLUDE_PADDING = 1
    AVERAGE_COUNT_EXCLUDE_PADDING = 2
    MAX_DETERMINISTIC = 3


class CudnnOpTensorOp(IntEnum):
    ADD = 0
    MUL = 1
    MIN = 2
    MAX = 3
    SQRT = 4
    NOT = 5


class CudnnReduceTensorIndices(IntEnum):
    REDUCE_TENSOR_NO_INDICES = 0


CudnnIndicesType = IntEnum("CudnnIndicesType", {"32BIT_INDICES": 0})


class CudnnSamplerType(IntEnum):
    BILINEAR = 0


class CudnnSoftmaxAlgorithm(IntEnum):
    ACCURATE = 1
    LOG = 2


class CudnnSoftmaxMode(IntEnum):
    INSTANCE = 0
    CHANNEL = 1


class CudnnBatchNormMode(IntEnum):
    SPATIAL = 1


class CudnnLRNMode(IntEnum):
    CROSS_CHANNEL_DIM1 = 0


class AttributeType(IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    BOOLEAN = 2
    INT64 = 3
    FLOAT = 4
    DOUBLE = 5
    VOID_PTR = 6
    CONVOLUTION_MODE = 7
    HEUR_MODE = 8
    KNOB_TYPE = 9
    NAN_PROPOGATION = 10  # NVIDIA's spelling
    NUMERICAL_NOTE = 11
    POINTWISE_MODE = 14
    BACKEND_DESCRIPTOR = 15
    REDUCTION_OPERATOR_TYPE = 18
    CHAR = 24
    NORM_MODE = 27
    NORM_FWD_PHASE = 28
    RNG_DISTRIBUTION = 29


class DescriptorType(IntEnum):
    POINTWISE_DESCRIPTOR = 0
    CONVOLUTION_DESCRIPTOR = 1
    ENGINE_DESCRIPTOR = 2
    ENGINECFG_DESCRIPTOR = 3
    ENGINEHEUR_DESCRIPTOR = 4
    EXECUTION_PLAN_DESCRIPTOR = 5
    KNOB_CHOICE_DESCRIPTOR = 7
    OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR = 10
    OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR = 11
    OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR = 12
    OPERATION_POINTWISE_DESCRIPTOR = 13
    OPERATIONGRAPH_DESCRIPTOR = 15
    VARIANT_PACK_DESCRIPTOR = 16
    TENSOR_DESCRIPTOR = 17
    MATMUL_DESCRIPTOR = 18
    OPERATION_MATMUL_DESCRIPTOR = 19
    REDUCTION_DESCRIPTOR = 21
    OPERATION_REDUCTION_DESCRIPTOR = 22
    OPERATION_NORM_FORWARD_DESCRIPTOR = 29
    OPERATION_NORM_BACKWARD_DESCRIPTOR = 30
    OPERATION_RESHAPE_DESCRIPTOR = 31
    RNG_DESCRIPTOR = 32
    OPERATION_RNG_DESCRIPTOR = 33
    DEVICEPROP_DESCRIPTOR = 38
    OPERATION_DIAGONAL_BAND_MASK_DESCRIPTOR = 44
    OPERATION_SOFTMAX_DESCRIPTOR = 45


class AttributeName(IntEnum):
    POINTWISE_MODE = 0
    POINTWISE_MATH_PREC = 1
    POINTWISE_NAN_PROPAGATION = 2
    POINTWISE_AXIS = 9
    CONVOLUTION_COMP_TYPE = 100
    CONVOLUTION_CONV_MODE = 101
    CONVOLUTION_DILATIONS = 102
    CONVOLUTION_FILTER_STRIDES = 103
    CONVOLUTION_POST_PADDINGS = 104
    CONVOLUTION_PRE_PADDINGS = 105
    CONVOLUTION_SPATIAL_DIMS = 106
    ENGINEHEUR_MODE = 200
    ENGINEHEUR_OPERATION_GRAPH = 201
    ENGINEHEUR_RESULTS = 202
    ENGINECFG_ENGINE = 300
    ENGINECFG_KNOB_CHOICES = 302
    EXECUTION_PLAN_HANDLE = 400
    EXECUTION_PLAN_ENGINE_CONFIG = 401
    EXECUTION_PLAN_WORKSPACE_SIZE = 402
    KNOB_CHOICE_KNOB_TYPE = 600
    KNOB_CHOICE_KNOB_VALUE = 601
    OPERATION_CONVOLUTION_FORWARD_ALPHA = 700
    OPERATION_CONVOLUTION_FORWARD_BETA = 701
    OPERATION_CONVOLUTION_FORWARD_CONV_DESC = 702
    OPERATION_CONVOLUTION_FORWARD_W = 703
    OPERATION_CONVOLUTION_FORWARD_X = 704
    OPERATION_CONVOLUTION_FORWARD_Y = 705
    OPERATION_CONVOLUTION_BWD_DATA_ALPHA = 706
    OPERATION_CONVOLUTION_BWD_DATA_BETA = 707
    OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC = 708
    OPERATION_CONVOLUTION_BWD_DATA_W = 709
    OPERATION_CONVOLUTION_BWD_DATA_DX = 710
    OPERATION_CONVOLUTION_BWD_DATA_DY = 711
    OPERATION_CONVOLUTION_BWD_FILTER_ALPHA = 712
    OPERATION_CONVOLUTION_BWD_FILTER_BETA = 713
    OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC = 714
    OPERATION_CONVOLUTION_BWD_FILTER_DW = 715
    OPERATION_CONVOLUTION_BWD_FILTER_X = 716
    OPERATION_CONVOLUTION_BWD_FILTER_DY = 717
    OPERATION_POINTWISE_PW_DESCRIPTOR = 750
    OPERATION_POINTWISE_XDESC = 751
    OPERATION_POINTWISE_BDESC = 752
    OPERATION_POINTWISE_YDESC = 753
    OPERATION_POINTWISE_TDESC = 758
    OPERATIONGRAPH_HANDLE = 800
    OPERATIONGRAPH_OPS = 801
    TENSOR_BYTE_ALIGNMENT = 900
    TENSOR_DATA_TYPE = 901
    TENSOR_DIMENSIONS = 902
    TENSOR_STRIDES = 903
    TENSOR_UNIQUE_ID = 906
    TENSOR_IS_VIRTUAL = 907
    TENSOR_IS_BY_VALUE = 908
    VARIANT_PACK_UNIQUE_IDS = 1000
    VARIANT_PACK_DATA_POINTERS = 1001
    VARIANT_PACK_WORKSPACE = 1003
    ENGINE_GLOBAL_INDEX = 1301
    ENGINE_NUMERICAL_NOTE = 1303
    MATMUL_COMP_TYPE = 1500
    OPERATION_MATMUL_ADESC = 1520
    OPERATION_MATMUL_BDESC = 1521
    OPERATION_MATMUL_CDESC = 1522
    OPERATION_MATMUL_DESC = 1523
    OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC = 1525
    OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC = 1526
    OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC = 1527
    REDUCTION_OPERATOR = 1600
    REDUCTION_COMP_TYPE = 1601
    OPERATION_REDUCTION_XDESC = 1610
    OPERATION_REDUCTION_YDESC = 1611
    OPERATION_REDUCTION_DESC = 1612
    OPERATION_NORM_FWD_MODE = 2000
    OPERATION_NORM_FWD_PHASE = 2001
    OPERATION_NORM_FWD_XDESC = 2002
    OPERATION_NORM_FWD_MEAN_DESC = 2003
    OPERATION_NORM_FWD_INV_VARIANCE_DESC = 2004
    OPERATION_NORM_FWD_SCALE_DESC = 2005
    OPERATION_NORM_FWD_BIAS_DESC = 2006
    OPERATION_NORM_FWD_EPSILON_DESC = 2007
    OPERATION_NORM_FWD_YDESC = 2013
    OPERATION_NORM_BWD_MODE = 2100
    OPERATION_NORM_BWD_XDESC = 2101
    OPERATION_NORM_BWD_MEAN_DESC = 2102
    OPERATION_NORM_BWD_INV_VARIANCE_DESC = 2103
    OPERATION_NORM_BWD_DYDESC = 2104
    OPERATION_NORM_BWD_SCALE_DESC = 2105
    OPERATION_NORM_BWD_DSCALE_DESC = 2107
    OPERATION_NORM_BWD_DBIAS_DESC = 2108
    OPERATION_NORM_BWD_DXDESC = 2109
    OPERATION_RESHAPE_XDESC = 2200
    OPERATION_RESHAPE_YDESC = 2201
    RNG_DISTRIBUTION = 2300
    RNG_BERNOULLI_DIST_PROBABILITY = 2305
    OPERATION_RNG_YDESC = 2310
    OPERATION_RNG_SEED = 2311
    OPERATION_RNG_DESC = 2312
    OPERATION_RNG_OFFSET_DESC = 2313
    DEVICEPROP_HANDLE = 2701
    DEVICEPROP_JSON_REPRESENTATION = 2702
    OPERATION_DIAGONAL_BAND_MASK_XDESC = 3000
    OPERATION_DIAGONAL_BAND_MASK_SEQ_LEN_KVDESC = 3001
    OPERATION_DIAGONAL_BAND_MASK_SEQ_LEN_QDESC = 3002
    OPERATION_DIAGONAL_BAND_MASK_LEFT_BOUND_DESC = 3003
    OPERATION_DIAGONAL_BAND_MASK_SHIFT_RIGHT_BOUND_DESC = 3004
    OPERATION_DIAGONAL_BAND_MASK_BDESC = 3005
    OPERATION_DIAGONAL_BAND_MASK_YDESC = 3006
    OPERATION_DIAGONAL_BAND_MASK_COMPARISON_MODE = 3007
    OPERATION_SOFTMAX_XDESC = 3100
    OPERATION_SOFTMAX_YDESC = 3101
    OPERATION_SOFTMAX_STATS_DESC = 3102


def _explain(library: Library, status: int) -> str:
    detail = create_string_buffer(2048)
    library.cudnnGetLastErrorString(detail, len(detail))
    name = library.cudnnGetErrorString(status).decode()
    return f"{name} {detail.value.decode(errors='replace')}".strip()


_NO_TEXT = create_string_buffer(1)


def _forget_error_text(library: Library) -> None:
    """Planning leaves text about the engines that it passed over, even when it succeeds.

    cuDNN keeps that for the thread until it is read, and a later failure may not replace it.
    """
    library.cudnnGetLastErrorString(_NO_TEXT, 1)


def _pointers(count: int) -> tuple[type, ...]:
    """Handles, descriptors, scales and data are all untyped pointers."""
    return (c_void_p,) * count


_INTS = POINTER(c_int)
_LEGACY_DESCRIPTORS = (
    *("Tensor", "Activation", "Pooling", "LRN", "Dropout"),
    *("OpTensor", "ReduceTensor", "SpatialTransformer"),
)
_DROPOUT_SETTINGS = c_void_p, c_void_p, c_float, c_void_p, c_size_t, c_ulonglong

TABLE = SignatureTable(
    name="cudnn",
    header="cudnn.h",
    calls={
        "cudnnCreate": (POINTER(c_void_p),),
        "cudnnDestroy": (c_void_p,),
        "cudnnSetStream": (c_void_p, c_void_p),
        "cudnnBackendCreateDescriptor": (c_int, POINTER(c_void_p)),
        "cudnnBackendDestroyDescriptor": (c_void_p,),
        "cudnnBackendSetAttribute": (c_void_p, c_int, c_int, c_int64, c_void_p),
        "cudnnBackendGetAttribute": (c_void_p, c_int, c_int, c_int64, POINTER(c_int64), c_void_p),
        "cudnnBackendFinalize": (c_void_p,),
        "cudnnBackendExecute": (c_void_p, c_void_p, c_void_p),
        **{f"cudnnCreate{kind}Descriptor": (POINTER(c_void_p),) for kind in _LEGACY_DESCRIPTORS},
        **{f"cudnnDestroy{kind}Descriptor": (c_void_p,) for kind in _LEGACY_DESCRIPTORS},
        "cudnnSetTensorNdDescriptor": (c_void_p, c_int, c_int, _INTS, _INTS),
        "cudnnAddTensor": _pointers(7),
        "cudnnTransformTensor": _pointers(7),
        "cudnnSetOpTensorDescriptor": (c_void_p, c_int, c_int, c_int),
        "cudnnOpTensor": _pointers(11),
        "cudnnSetReduceTensorDescriptor": (c_void_p, *[c_int] * 5),
        "cudnnGetReductionWorkspaceSize": (*_pointers(4), POINTER(c_size_t)),
        "cudnnReduceTensor": (*_pointers(3), c_size_t, c_void_p, c_size_t, *_pointers(6)),
        "cudnnConvolutionBackwardBias": _pointers(7),
        "cudnnSetSpatialTransformerNdDescriptor": (c_void_p, c_int, c_int, c_int, _INTS),
        "cudnnSpatialTfGridGeneratorForward": _pointers(4),
        "cudnnSpatialTfGridGeneratorBackward": _pointers(4),
        "cudnnSpatialTfSamplerForward": _pointers(9),
        "cudnnSpatialTfSamplerBackward": _pointers(14),
        "cudnnSetActivationDescriptor": (c_void_p, c_int, c_int, c_double),
        "cudnnSetActivationDescriptorSwishBeta": (c_void_p, c_double),
        "cudnnActivationForward": _pointers(8),
        "cudnnActivationBackward": _pointers(12),
        "cudnnSetPoolingNdDescriptor": (c_void_p, c_int, c_int, c_int, _INTS, _INTS, _INTS),
        "cudnnPoolingForward": _pointers(8),
        "cudnnPoolingBackward": _pointers(12),
        "cudnnSoftmaxForward": (c_void_p, c_int, c_int, *_pointers(6)),
        "cudnnSoftmaxBackward": (c_void_p, c_int, c_int, *_pointers(8)),
        "cudnnSetLRNDescriptor": (c_void_p, c_uint, c_double, c_double, c_double),
        "cudnnLRNCrossChannelForward": (c_void_p, c_void_p, c_int, *_pointers(6)),
        "cudnnLRNCrossChannelBackward": (c_void_p, c_void_p, c_int, *_pointers(10)),
        "cudnnBatchNormalizationForwardInference": (c_void_p, c_int, *_pointers(11), c_double),
        "cudnnBatchNormalizationForwardTraining": (
            *(c_void_p, c_int, *_pointers(9)),
            *(c_double, *_pointers(2)),  # the momentum, and the running statistics
            *(c_double, *_pointers(2)),  # epsilon, and the saved ones
        ),
        "cudnnBatchNormalizationBackward": (
            c_void_p,
            c_int,
            *_pointers(14),
            c_double,
            *_pointers(2),
        ),
        "cudnnDropoutGetStatesSize": (c_void_p, POINTER(c_size_t)),
        "cudnnDropoutGetReserveSpaceSize": (c_void_p, POINTER(c_size_t)),
        "cudnnSetDropoutDescriptor": _DROPOUT_SETTINGS,
        "cudnnRestoreDropoutDescriptor": _DROPOUT_SETTINGS,
        "cudnnDropoutForward": (*_pointers(7), c_size_t),
        "cudnnDropoutBackward": (*_pointers(7), c_size_t),
    },
    queries={
        "cudnnGetVersion": (c_size_t,),
        "cudnnGetCudartVersion": (c_size_t,),
        "cudnnGetErrorString": (c_char_p, c_int),
        "cudnnGetLastErrorString": (None, c_char_p, c_size_t),
    },
    enums={
        CudnnStatus: "CUDNN_STATUS_",
        CudnnDataType: "CUDNN_DATA_",
        CudnnConvolutionMode: "CUDNN_",
        BackendHeurMode: "CUDNN_HEUR_MODE_",
        BackendNumericalNote: "CUDNN_NUMERICAL_NOTE_",
        CudnnNanPropagation: "CUDNN_",
        CudnnActivationMode: "CUDNN_ACTIVATION_",
        CudnnPointwiseMode: "CUDNN_POINTWISE_",
        CudnnReduceTensorOp: "CUDNN_REDUCE_TENSOR_",
        BackendNormMode: "CUDNN_",
        BackendNormFwdPhase: "CUDNN_NORM_FWD_",
        RngDistribution: "CUDNN_RNG_DISTRIBUTION_",
        CudnnPoolingMode: "CUDNN_POOLING_",
        CudnnOpTensorOp: "CUDNN_OP_TENSOR_",
        CudnnReduceTensorIndices: "CUDNN_",
        CudnnIndicesType: "CUDNN_",
        CudnnSamplerType: "CUDNN_SAMPLER_",
        CudnnSoftmaxAlgorithm: "CUDNN_SOFTMAX_",
        CudnnSoftmaxMode: "CUDNN_SOFTMAX_MODE_",
        CudnnBatchNormMode: "CUDNN_BATCHNORM_",
        CudnnLRNMode: "CUDNN_LRN_",
        AttributeType: "CUDNN_TYPE_",
        DescriptorType: "CUDNN_BACKEND_",
        AttributeName: "CUDNN_ATTR_",
    },
    explain=_explain,
    optional={
        "CUDNN_NUMERICAL_NOTE_FULL_PRECISION_MATH": "CUDNN_HAS_FULL_PRECISION_MATH_NUMERICAL_NOTE"
    },
    newer={
        "OPERATION_DIAGONAL_BAND_MASK_": "CUDNN_VERSION >= 92000",
        "OPERATION_SOFTMAX_": "CUDNN_VERSION >= 92000",
    },
    after_success=dict.fromkeys(
        ["cudnnBackendFinalize", "cudnnBackendGetAttribute"], _forget_error_text
    ),
)
