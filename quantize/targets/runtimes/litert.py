"""LiteRT on phones and desktops, with XNNPACK, from tflite-runtime 2.14 on.

The releases' operator versions and defects were found by running their wheels.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from quantize.targets.target import BOTH, ONLY_8, Defect, Release, Target, has_many_axes, names

if TYPE_CHECKING:
    from quantize.litert.operators import Operator

COMPARISONS = names("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL")


def _release(version: str, runtime_version: str, **operator_versions: int) -> Release:
    return Release("ai-edge-litert", version, runtime_version, operator_versions)


# fmt: off
_RELEASES = (
    Release("tflite-runtime", "2.14.0", "2.14.0"),
    _release("1.0.1", "2.18.0", CAST=6, CONV_2D=8, DEQUANTIZE=6, DILATE=1, DYNAMIC_UPDATE_SLICE=2,
             EMBEDDING_LOOKUP=4, FULLY_CONNECTED=11, GATHER=7, GATHER_ND=5, LOG=2, REDUCE_WINDOW=1,
             RSQRT=3, STABLEHLO_COMPOSITE=1, TRANSPOSE_CONV=5),
    _release("1.1.2", "2.19.0", CAST=7, DYNAMIC_UPDATE_SLICE=3),
    _release("1.2.0", "2.20.0", TRANSPOSE=7),
    _release("1.3.0", "2.20.0", DYNAMIC_UPDATE_SLICE=4),
    _release("2.0.3", "2.21.0", PAD=5, PADV2=5, SQRT=2),
    _release("2.1.0", "2.21.0", CAST=8, DEQUANTIZE=7, EQUAL=5, FULLY_CONNECTED=14, NOT_EQUAL=4,
             QUANTIZE=4, SLICE=7),
    _release("2.1.2", "2.21.0", CONCATENATION=5, DYNAMIC_UPDATE_SLICE=5, EMBEDDING_LOOKUP=5),
    _release("2.1.3", "2.22.0", DEQUANTIZE=8, QUANTIZE=5, UNPACK=5),
    _release("2.1.6", "2.22.0", ADD=6, CONCATENATION=6, COS=2, DYNAMIC_UPDATE_SLICE=6, GELU=3,
             MUL=8, SIN=2, SLICE=8, SOFTMAX=4, TRANSPOSE=8),
    _release("2.2.0", "2.22.0", BROADCAST_TO=4, CAST=9, CONCATENATION=7, DEQUANTIZE=9, FILL=5,
             GATHER=8, GATHER_ND=6, PACK=5, PAD=6, PADV2=6, REVERSE_V2=4, SPLIT=5, SPLIT_V=3,
             UNPACK=6),
)
# fmt: on


def _compares_inexactly(op: Operator) -> bool:
    """The kernel shifts codes up by 8 bits and multiplies them by their scale, if that is < 1."""
    return op.is_wide or any(x.is_quantized and not 2**-7 <= x.scale[0] < 1 for x in op.inputs)


def _skips_last_inputs(op: Operator) -> bool:
    """Says whether SAME padding comes out negative along an axis, for some size if it is open."""
    axes = zip(op.inputs[0].signature[1:3], op.windows, op.strides)
    return op.attrs["padding"] == "SAME" and any(
        window <= ((size or 0) - 1) % stride for size, window, stride in axes
    )


# Every target's files are checked in LiteRT, and tflite-micro has the same reference kernels.
INEXACT_COMPARISON = Defect(
    "a comparison takes only 8-bit values, on a scale from 1/128 to 1",
    COMPARISONS,
    _compares_inexactly,
    "on_int32_codes",
)
_DEFECTS = (
    INEXACT_COMPARISON,
    Defect(
        "comparisons and selections take at most four axes",
        COMPARISONS | names("LOGICAL_AND LOGICAL_OR SELECT_V2 FLOOR_DIV FLOOR_MOD PRELU"),
        has_many_axes,
        "fewer_axes",
    ),
    Defect(
        "arithmetic that XNNPACK does not take aborts if it broadcasts over five axes",
        names("ADD SUB MUL"),
        lambda op: has_many_axes(op) and op.inputs[0].shape != op.inputs[1].shape,
        "fewer_axes",
        fixed_in="1.0.1",
    ),
    Defect(
        "most operators take at most five axes",
        None,
        lambda op: has_many_axes(op) and max(op.rank, len(op.outputs[0].shape)) > 5,
        "fewer_axes",
    ),
    Defect(
        "QUANTIZE does not go from int8 to int16",
        names("QUANTIZE"),
        lambda op: op.reads("int8") and op.is_wide,
        "quantize_from_int32",
        fixed_in="2.1.3",
    ),
    Defect(
        "XNNPACK shifts a convolution whose SAME padding is negative",
        names("CONV_2D DEPTHWISE_CONV_2D"),
        lambda op: not op.is_wide and _skips_last_inputs(op),
        "explicit_padding",
        fixed_in="2.2.0",
    ),
    Defect(
        "a 16-bit dense layer with per-channel scales is wrong unless its result has two axes",
        names("FULLY_CONNECTED"),
        lambda op: op.is_wide and op.is_per_channel and len(op.outputs[0].shape) != 2,
        "dense_on_rows",
        fixed_in="1.1.2",
    ),
    Defect(
        "a 16-bit SUM cannot rescale",
        names("SUM"),
        lambda op: op.is_wide,
        "sum_as_mean",
        fixed_in="1.3.0",
    ),
    Defect(
        "there is no quantized LOG and no 16-bit RSQRT",
        names("LOG RSQRT"),
        lambda op: op.is_wide or (op.code == "LOG" and op.reads("int8")),
        "table_lookup",
        fixed_in="1.0.1",
    ),
    Defect(
        "there is no 16-bit GELU",
        names("GELU"),
        lambda op: op.is_wide,
        "table_lookup",
        fixed_in="1.3.0",
    ),
    Defect(
        "there is no 16-bit TILE",
        names("TILE"),
        lambda op: op.is_wide,
        "on_int32_codes",
        fixed_in="2.1.3",
    ),
    Defect(
        "a dense layer with 4-bit weights is wrong, whatever its version says",
        names("FULLY_CONNECTED"),
        lambda op: op.is_packed,
        fixed_in="1.2.0",
    ),
    Defect(
        "weights with a scale for each block are refused, or wrong",
        None,
        lambda op: any(x.block_scales is not None for x in op.inputs),
        fixed_in="2.1.0",
    ),
    Defect(
        "XNNPACK's BATCH_MATMUL is wrong if its right operand has a zero point",
        names("BATCH_MATMUL"),
        lambda op: op.inputs[1].zero_point,
        fixed_in="2.1.3",
    ),
)

TARGET = Target(
    name="litert",
    lacking_for={
        "bool": names("PACK SPLIT SPLIT_V"),
        "int32": names("RELU"),
        "int64": names("RELU UNPACK ABS ARG_MAX ARG_MIN SQUARED_DIFFERENCE"),
    },
    has_open_sizes=True,
    has_signatures=True,
    has_hybrid_kernels=True,
    runs_mediapipe=True,
    has_xnnpack=True,
    min_loop_steps=16,  # A loop is up to a quarter slower, and a short one saves few bytes.
    updates_in_place=names("float32 int8 int32"),
    packed_weights={"CONV_2D": ONLY_8, "DEPTHWISE_CONV_2D": ONLY_8, "FULLY_CONNECTED": BOTH},
    # Releases without that defect leave such a product to the built-in kernel, which is slower.
    symmetric_operands={"BATCH_MATMUL": 1},
    overwrites_aliases=True,
    defects=_DEFECTS,
    releases=_RELEASES,
)
