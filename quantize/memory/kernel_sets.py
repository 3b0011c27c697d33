"""What each op takes from tflite-micro's arena, in the kernel sets that firmware is built with.

The sizes of records are those of a 64-bit build, which bound those of a 32-bit one.
"""

from __future__ import annotations

import enum
import functools
import math
import re

from quantize.litert.operators import ABSENT, FileTensor, Operator

ALIGNMENT = 16


class KernelSet(enum.StrEnum):
    REFERENCE = "reference"
    CMSIS_NN = "cmsis-nn"  # Its portable C, as on a Cortex-M0 or M3.
    ESP_NN = "esp-nn"
    DSP = "cmsis-nn-dsp"  # Cortex-M4, M7 and M33.
    HELIUM = "cmsis-nn-helium"  # Cortex-M55 and M85.

    @property
    def is_cmsis(self) -> bool:
        return self.startswith("cmsis")

    @property
    def pointer_bytes(self) -> int:
        """The portable sets also run on a 64-bit host."""
        return 4 if self in (KernelSet.DSP, KernelSet.HELIUM) else 8


# The bytes of an op's parsed options, and of its kernel's state in the set where that is largest.
_RECORDS = {
    code: sizes
    for codes, sizes in {
        "ADD SUB DIV": (8, 64),
        "MUL": (4, 48),
        "CONV_2D DEPTHWISE_CONV_2D": (28, 80),
        "TRANSPOSE_CONV": (20, 96),
        "FULLY_CONNECTED": (16, 64),
        "BATCH_MATMUL": (4, 128),
        "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": (40, 48),
        "SOFTMAX": (4, 96),
        "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL LOG_SOFTMAX CUMSUM": (4, 48),
        "RESHAPE SQUEEZE": (36, 0),
        "CONCATENATION": (8, 48),
        "STRIDED_SLICE": (24, 96),
        "PAD PADV2": (0, 64),
        "SQUARED_DIFFERENCE": (0, 112),
        "ELU": (0, 256),
        "QUANTIZE DEQUANTIZE RELU PRELU HARD_SWISH ABS RSQRT": (0, 32),
        "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL": (0, 32),
        "LEAKY_RELU MIRROR_PAD": (4, 32),
        "RELU6 LOGISTIC TANH SELECT_V2 SPACE_TO_BATCH_ND": (0, 16),
        "WHILE IF": (8, 16),
        "GATHER GATHER_ND DEPTH_TO_SPACE SPACE_TO_DEPTH": (8, 32),
        "PACK UNPACK CAST SPLIT SPLIT_V ARG_MAX ARG_MIN SHAPE": (8, 0),
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": (4, 0),
        "SLICE TRANSPOSE EXPAND_DIMS MAXIMUM MINIMUM BROADCAST_TO REVERSE_V2": (0, 0),
        "LOGICAL_AND LOGICAL_OR LOGICAL_NOT BATCH_TO_SPACE_ND DYNAMIC_UPDATE_SLICE": (0, 0),
        "UNIDIRECTIONAL_SEQUENCE_LSTM": (16, 688),
    }.items()
    for code in codes.split()
}
_UNLISTED = (16, 112)
_MORE_IN_CMSIS = {"FULLY_CONNECTED": 32, "UNIDIRECTIONAL_SEQUENCE_LSTM": 320}
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL")


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def byte_size(tensor: FileTensor) -> int:
    return _byte_size(tensor.shape, tensor.dtype)


@functools.lru_cache(4096)
def _byte_size(shape: tuple[int, ...], dtype: str) -> int:
    bits = re.search(r"\d+", dtype)  # A boolean takes a byte.
    return -(-math.prod(shape) * (int(bits[0]) if bits else 8) // 8)


def _scale_count(tensor: FileTensor) -> int:
    return len(tensor.scale) if tensor.is_quantized else 0


def tensor_record_bytes(kernels: KernelSet) -> int:
    return 3 * kernels.pointer_bytes


def record_bytes(op: Operator, kernels: KernelSet) -> int:
    """Returns the size of the op's node, its options and its kernel's state."""
    size = 8 * kernels.pointer_bytes + sum(_RECORDS.get(op.code, _UNLISTED))
    return size + kernels.is_cmsis * _MORE_IN_CMSIS.get(op.code, 0)


def table_bytes(op: Operator, kernels: KernelSet) -> int:
    """Returns the size of what the op computes at start-up, and keeps."""
    if op.code in CONVOLUTIONS:  # A multiplier and a shift for each channel.
        return 2 * aligned(4 * op.outputs[0].shape[-1])
    if op.code == "FULLY_CONNECTED":  # Helium also keeps the sums of the weights.
        vectors = 2 * (_scale_count(op.inputs[1]) > 1) + (kernels is KernelSet.HELIUM)
        return vectors * aligned(4 * op.inputs[1].shape[0])
    if op.code == "SOFTMAX" and op.reads("int16"):
        return 2 * aligned(2 * 513)
    if op.code == "BATCH_MATMUL":  # It keeps a transposed copy of an operand.
        is_copied = (op.attrs.get("adj_x"), not op.attrs.get("adj_y"))
        return sum(64 + aligned(byte_size(x)) for x, copied in zip(op.inputs, is_copied) if copied)
    if op.code == "UNIDIRECTIONAL_SEQUENCE_LSTM" and kernels.is_cmsis:
        return 8 * aligned(op.outputs[0].shape[-1] * (8 if op.reads("int16") else 4))
    return 0


def preparation_bytes(op: Operator) -> int:
    """Returns what the op borrows at start-up, for a full description of each operand."""
    described = [x for x in (*op.inputs, *op.outputs) if x is not ABSENT]
    if op.code in CONVOLUTIONS:
        described += [op.inputs[0], op.inputs[1], op.outputs[0]]
    elif op.code not in ("FULLY_CONNECTED", "UNIDIRECTIONAL_SEQUENCE_LSTM"):
        described *= 2  # Many kernels ask twice.
    return sum(64 + x.is_quantized * aligned(28 + 4 * _scale_count(x), 8) for x in described)


def scratch_buffers(op: Operator, kernels: KernelSet) -> list[int]:
    """Returns the sizes of the buffers that the op needs while it runs."""
    sizes = []
    if op.code in REDUCTIONS:
        sums = 4 * math.prod(op.outputs[0].shape) * (op.code in ("MEAN", "SUM"))
        sizes = [sums, 4 * len(op.inputs[0].shape), 4 * math.prod(op.inputs[1].shape)]
    elif op.code == "MIRROR_PAD":
        sizes = [4 * len(op.inputs[0].shape)] * 2
    elif op.code == "ADD_N":
        sizes = [8 * len(op.inputs)]
    elif op.code == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        cell = op.inputs[19]
        sizes = [byte_size(cell)] * (3 if kernels.is_cmsis and cell.is_quantized else 4)
    elif not op.outputs or not op.outputs[0].is_quantized:
        pass
    elif op.code == "TRANSPOSE_CONV" and not (kernels.is_cmsis and op.reads("int8", 2)):
        sizes = [4 * byte_size(op.outputs[0])]
    elif kernels.is_cmsis:
        sizes = _cmsis_scratch(op, kernels)
    elif op.is_packed:  # The weights are unpacked for each run.
        sizes = [math.prod(op.inputs[1].shape)]
    elif op.code == "SOFTMAX" and kernels is KernelSet.ESP_NN and op.outputs[0].dtype == "int8":
        sizes = [4 * max(op.inputs[0].shape[1:2], default=0)]
    return [size for size in sizes if size]


def _column_bytes(values: int, kernels: KernelSet, is_wide: bool = False) -> int:
    """Returns the size of the buffer into which a convolution gathers its windows."""
    if kernels is KernelSet.HELIUM:
        return 4 * aligned(values * (1 + is_wide))
    return 4 * aligned(values, 4)


def _cmsis_scratch(op: Operator, kernels: KernelSet) -> list[int]:
    x, y = op.inputs[0], op.outputs[0]
    if op.code == "CONV_2D":
        _, height, width, depth = op.inputs[1].shape
        if (height, width, depth, op.is_wide) != (1, 1, x.shape[3], False):
            return [_column_bytes(height * width * x.shape[3], kernels, op.is_wide)]
    elif op.code == "DEPTHWISE_CONV_2D" and not op.is_wide:
        _, height, width, depth = op.inputs[1].shape
        window = height * width
        if kernels is KernelSet.HELIUM and x.shape[3] == 1 < depth:  # As a plain convolution.
            return [_column_bytes(window, kernels) + window * depth]
        if kernels is KernelSet.HELIUM:
            return [4 * 124 * window]
        is_gathered = op.is_packed or (kernels is KernelSet.DSP and (height, width) != (3, 3))
        return [2 * depth * window * is_gathered * (x.shape[3] == depth)]
    elif op.code == "TRANSPOSE_CONV":
        (depth, height, width, inputs), x = op.inputs[1].shape, op.inputs[2]
        down, across = op.attrs["stride_h"], op.attrs["stride_w"]
        if max(down, across) <= 2 and inputs > 16:  # As a convolution with reversed weights.
            window = height * width * inputs
            return [_column_bytes(window, kernels), window * depth]
        return [4 * ((x.shape[2] - 1) * across + max(width, down)) * depth * max(height, down), 1]
    elif op.code == "FULLY_CONNECTED" and len(y.shape) > 2 and not (op.is_wide or op.is_packed):
        return [8 * y.shape[-1] * (_scale_count(op.inputs[1]) == 1)]
    elif (op.code, kernels) in (
        ("AVERAGE_POOL_2D", KernelSet.DSP),
        ("BATCH_MATMUL", KernelSet.HELIUM),
    ):
        return [4 * y.shape[-1]]
    return []
