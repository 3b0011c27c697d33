"""tflite-micro, with its reference kernels, CMSIS-NN (Cortex-M) or ESP-NN (ESP32)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from quantize.targets.runtimes import litert
from quantize.targets.target import ONLY_8, Defect, Target, has_many_axes, names

if TYPE_CHECKING:
    from quantize.ir.ops import Op
    from quantize.litert.operators import Operator

_KERNELS = names("""
    ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CAST
    CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE ELU EQUAL EXPAND_DIMS
    FAKE_QUANT FROM_INTEGER FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH
    IDENTITY LEAKY_RELU LESS LESS_EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX
    LOOKUP MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NOT_EQUAL PACK PAD PADV2 PRELU QUANTIZE
    REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    REVERSE_V2 RSQRT SELECT_V2 SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V
    SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK
    DYNAMIC_UPDATE_SLICE
""")
_ONLY_8_BITS = names("""
    BATCH_TO_SPACE_ND GATHER GATHER_ND MIRROR_PAD REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR
    SPACE_TO_BATCH_ND
""")
_FLOAT_OPERATORS = names("""
    ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_ARGS
    BROADCAST_TO CAST CEIL CONCATENATION CONV_2D COS CUMSUM DEPTHWISE_CONV_2D DEPTH_TO_SPACE
    DEQUANTIZE DIV ELU EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD
    FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION
    L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC
    LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2
    PRELU QUANTIZE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE SOFTMAX
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE
    STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK WHILE ZEROS_LIKE
    TFLite_Detection_PostProcess
""")
_NO_MASKS = names("""
    BROADCAST_TO EXPAND_DIMS GATHER GATHER_ND MIRROR_PAD PACK PAD REVERSE_V2 SPLIT SPLIT_V SQUEEZE
    TRANSPOSE UNPACK
""")
_NO_INT32 = names("""
    ABS ARG_MAX ARG_MIN GATHER GATHER_ND MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU SELECT_V2 SUM
    TRANSPOSE
""")
_NO_INT64 = _NO_INT32 | names("""
    ADD CONCATENATION MUL PACK PAD PADV2 SLICE SPLIT SPLIT_V SQUARED_DIFFERENCE STRIDED_SLICE SUB
    UNPACK
""")


def _cast(op: Op) -> str | None:
    dtype = op.attrs["to"]
    return f"CAST does not write {dtype}; use int32" if dtype in ("uint8", "int64") else None


def _misplaces_rows(op: Operator) -> bool:
    (height, _), (stride, _) = op.windows, op.strides
    overhang = (op.inputs[2].shape[1] - 1) * stride + height - op.outputs[0].shape[1]
    return not op.is_wide and op.attrs["padding"] == "SAME" and max(overhang, 0) // 2 % stride > 0


def _needs_activation(op: Operator) -> bool:
    """Says whether the result can hold values that its fused activation must clip."""
    (y,) = op.outputs
    if not (op.activation and y.is_quantized):
        return False
    is_capped = op.activation == "RELU" or 255 * y.scale[0] <= 6.001
    return not (y.zero_point == -128 and is_capped)


def _broadcasts_within_rows(op: Operator) -> bool:
    """Says whether an operand of several values is spread over the last axis."""
    whole = op.outputs[0].shape
    is_spread = (x.shape[-1:] != whole[-1:] and math.prod(x.shape) > 1 for x in op.inputs)
    return op.outputs[0].dtype == "int8" and any(is_spread)


_DEFECTS = (
    litert.INEXACT_COMPARISON,
    Defect(
        "CMSIS-NN refuses per-channel scales in a 16-bit dense layer, and ESP-NN ignores them",
        names("FULLY_CONNECTED"),
        lambda op: op.is_wide and op.is_per_channel,
        "dense_as_convolution",
    ),
    Defect(
        "CMSIS-NN aborts on a dense layer of over four axes, or of over two with one scale",
        names("FULLY_CONNECTED"),
        lambda op: not 2 <= len(op.outputs[0].shape) <= (4 if op.is_per_channel else 2),
        "dense_on_rows",
    ),
    Defect(
        "an 8-bit sigmoid or tanh saturates too soon if its input's scale is 4 or more",
        names("LOGISTIC TANH"),
        lambda op: not op.is_wide and op.inputs[0].is_quantized and op.inputs[0].scale[0] >= 3.75,
        "table_lookup",
    ),
    Defect("most operators take at most four axes", None, has_many_axes, "fewer_axes"),
    Defect(
        "CMSIS-NN can misread an operand of a minimum or maximum that is spread over the last axis",
        names("MINIMUM MAXIMUM"),
        _broadcasts_within_rows,
        "operands_written_out",
    ),
    Defect(
        "ESP-NN aborts on a grouped convolution, and CMSIS-NN is right only at 8 bits",
        names("CONV_2D"),
        lambda op: op.attrs["groups"] > 1,
        "convolution_for_each_group",
    ),
    Defect(
        "CMSIS-NN ignores a transposed convolution's fused activation",
        names("TRANSPOSE_CONV"),
        _needs_activation,
        "activation_apart",
    ),
    Defect(
        "CMSIS-NN misplaces a transposed convolution's rows unless the stride divides the padding",
        names("TRANSPOSE_CONV"),
        _misplaces_rows,
        "cropped_afterwards",
    ),
)

TARGET = Target(
    name="tflite-micro",
    min_loop_steps=3,
    updates_in_place=names("float32 int8 int16 int32"),
    kernels=_KERNELS,
    only_8_bits=_ONLY_8_BITS,
    lacking_for={"bool": _NO_MASKS, "int32": _NO_INT32, "int64": _NO_INT64},
    has_int64=False,
    has_arena=True,
    float_operators=_FLOAT_OPERATORS,
    packed_weights=dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"], ONLY_8),
    packs_per_tensor=names("FULLY_CONNECTED"),
    max_concatenated=10,
    pads_batches_with_zero_point=False,
    max_rank=6,
    objections={"CAST": _cast},
    defects=_DEFECTS,
)
