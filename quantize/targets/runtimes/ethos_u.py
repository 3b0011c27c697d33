"""Ethos-U55 and U65, through the Vela compiler. Every integer op must run on the NPU."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from quantize.targets.runtimes import tflite_micro
from quantize.targets.target import Defect, Target, has_many_axes, literal_values, names

if TYPE_CHECKING:
    from quantize.ir.ops import Op
    from quantize.litert.operators import Operator

_KERNELS = names("""
    ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D ELU EXP
    EXPAND_DIMS FAKE_QUANT FROM_INTEGER FULLY_CONNECTED GELU HARD_SWISH IDENTITY LEAKY_RELU LOG
    LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL PACK PAD PADV2 PRELU QUANTIZE
    REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX SPLIT SPLIT_V SQUARED_DIFFERENCE SQUEEZE
    STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK
""")
_MAX_STRIDE = 3


def _stride(op: Op) -> str | None:
    if max(op.attrs["stride_h"], op.attrs["stride_w"]) <= _MAX_STRIDE:
        return None
    if op.kernel == "DEPTHWISE_CONV_2D":
        return "a depthwise convolution's strides are at most 3"
    is_dilated = op.attrs.get("dilation_h_factor", 1) * op.attrs.get("dilation_w_factor", 1) > 1
    if is_dilated or op.attrs["padding"] != "VALID":
        return "a stride above 3 needs VALID padding and no dilation"
    return None


def pool_window(op: Op) -> str | None:
    height, width = op.attrs["filter_height"], op.attrs["filter_width"]
    if op.kernel == "AVERAGE_POOL_2D" and op.attrs["padding"] == "SAME" and max(height, width) > 8:
        return "an average pool with SAME padding is at most 8 wide"
    if height > 256 or height * width > 2**16:
        return "a pool's window is at most 256 high, and covers at most 65,536 values"
    return None


def output_padding(op: Op) -> str | None:
    strides = (op.attrs["stride_h"], op.attrs["stride_w"])
    sizes = zip(op.tensors[0].shape[1:3], op.outputs[0].shape[1:3], strides, op.attrs["window"])
    for old, new, stride, window in sizes:
        extra = window - stride if op.attrs["padding"] == "VALID" else 0
        if old and new and new != old * stride + extra:
            return "a transposed convolution has no output padding"
    return None


def _transposed(op: Op) -> str | None:
    strides = (op.attrs["stride_h"], op.attrs["stride_w"])
    is_flat = 1 in op.outputs[0].shape[1:3]
    if max(strides) > 2 or (strides[0] != strides[1] and not is_flat):
        return "a transposed convolution's strides are 1x1 or 2x2"
    return output_padding(op)


def resize_factors(op: Op) -> set[float]:
    """Returns by how much a resize enlarges its axes. A copy or a single pixel has no factor."""
    before, after = op.tensors[0].shape[1:3], op.outputs[0].shape[1:3]
    if before in ((1, 1), after):
        return set()
    corner = op.attrs["align_corners"]
    return {
        (new - corner) / max(old - corner, 1) if old and new else 0
        for old, new in zip(before, after)
        if new != 1
    }


def _resize(op: Op) -> str | None:
    is_centred = op.kernel == "RESIZE_BILINEAR" and op.attrs["half_pixel_centers"]
    factors = resize_factors(op)
    if len(factors) <= 1 and factors <= ({2} if is_centred else {2, 4, 8}):
        return None
    return f"a resize enlarges both axes by {'2' if is_centred else '2, 4 or 8'}"


def _arg_max(op: Op) -> str | None:
    x = op.tensors[0]
    fits = literal_values(op, 1) == (x.rank - 1,) and (x.shape[-1] or 128) < 128
    return None if fits else "argmax takes a last axis of up to 127"


def _strides_outside_image(op: Operator) -> bool:
    strides = op.inputs[3].data
    return strides is not None and (strides[-1] != 1 or (len(strides) == 4 and strides[0] != 1))


_DEFECTS = (
    Defect(
        "a softmax has fewer than 65,536 rows",
        names("SOFTMAX"),
        lambda op: math.prod(op.inputs[0].shape[:-1]) >= 2**16,
        "rows_in_parts",
    ),
    Defect("most operators take at most four axes", None, has_many_axes, "fewer_axes"),
    Defect(
        "a slice has strides over height and width only",
        names("STRIDED_SLICE"),
        _strides_outside_image,
        "slice_each_axis",
    ),
    Defect(
        "there is no BROADCAST_TO", names("BROADCAST_TO"), lambda op: True, "broadcast_by_tiling"
    ),
)

TARGET = Target(
    name="ethos-u",
    kernels=_KERNELS,
    only_8_bits=names("BATCH_MATMUL GELU"),
    lacking_for={"bool": names("PACK SPLIT SPLIT_V")},
    has_int64=False,
    vela=("ethos-u55-128", "Ethos_U55_High_End_Embedded"),
    # tflite-micro runs what stays float, on the CPU beside the NPU.
    float_operators=tflite_micro.TARGET.float_operators,
    compresses_weights=True,
    max_concatenated=10,
    max_padded_stride=_MAX_STRIDE,
    averages_one_image=True,
    has_row_products=False,
    slices_backwards=False,
    max_mean_axis=4095,
    max_rank=6,
    max_scale=2.0**31,
    resizes_freely=False,
    objections={
        "CONV_2D": _stride,
        "DEPTHWISE_CONV_2D": _stride,
        "TRANSPOSE_CONV": _transposed,
        "MAX_POOL_2D": lambda op: pool_window(op) or _stride(op),
        "AVERAGE_POOL_2D": lambda op: pool_window(op) or _stride(op),
        "RESIZE_BILINEAR": _resize,
        "RESIZE_NEAREST_NEIGHBOR": _resize,
        "ARG_MAX": _arg_max,
    },
    defects=_DEFECTS,
)
