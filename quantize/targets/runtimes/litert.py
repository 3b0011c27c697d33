"""LiteRT on phones and desktops, with XNNPACK, from tflite-runtime 2.14 on."""

from quantize.targets.target import BOTH, ONLY_8, Target, names

TARGET = Target(
    name="litert",
    lacking_for={
        "bool": names("PACK SPLIT SPLIT_V"),
        "int32": names("RELU"),
        "int64": names("RELU UNPACK ABS ARG_MAX ARG_MIN SQUARED_DIFFERENCE"),
    },
    has_open_sizes=True,
    has_xnnpack=True,
    packed_weights={"CONV_2D": ONLY_8, "DEPTHWISE_CONV_2D": ONLY_8, "FULLY_CONNECTED": BOTH},
    # With a zero point there, XNNPACK is wrong from LiteRT 2.0.3 to 2.1.2, and absent afterwards.
    symmetric_operands={"BATCH_MATMUL": 1},
    max_ranks={"TRANSPOSE": 6, "SLICE": 5, "STRIDED_SLICE": 5, "PAD": 5, "PADV2": 5},
)
