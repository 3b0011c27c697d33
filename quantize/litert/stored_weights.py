"""The file's tensors for a layer's weights, in each form that LiteRT's kernels read."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from quantize.ir.ops import Op
from quantize.kernels import KERNELS
from quantize.litert.operators import FileTensor, Operator, constant
from quantize.simulation.quantizers import Quantized
from quantize.targets import TARGETS

_CHUNK_VALUES = 2**20  # The codes are found a few rows at a time, to bound the memory.


def stored(op: Op, quantized: Quantized, name: str, target: str) -> FileTensor:
    """Returns the tensor that holds the weights' codes, or their float values."""
    layout, spec = KERNELS[op.kernel].weights, op.weights
    assert layout is not None
    values = np.asarray(memoryview(quantized.values))
    if spec.mode == "float":
        dtype = f"float{spec.bits}"
        return constant(name, values.transpose(layout.permutation).astype(dtype, "C"), dtype)
    scale = np.asarray(quantized.scale)
    codes = np.ascontiguousarray(_codes(values, scale).transpose(layout.permutation))
    tensor = FileTensor(name, codes.shape, f"int{_stored_bits(op, values.shape, target)}")
    tensor.data = codes
    if spec.block_size:
        scales = scale[:, 0].T.astype(np.float16, "C")
        tensor.block_scales = constant(f"{name}/scales", scales, "float16")
    elif spec.per_channel or op.activations.mode == "dynamic":
        # With one scale, LiteRT's dynamic convolution would round its input more coarsely.
        tensor.scale, tensor.axis = np.resize(scale, values.shape[-1]), layout.channel_axis
    else:
        tensor.scale = np.ravel(scale)
    return tensor


def bits_per_weight(op: Op, shape: Sequence[int], target: str) -> float:
    """Returns what each of a layer's weights takes in the file, with its share of the scales."""
    spec = op.weights
    if spec.mode == "float":
        return spec.bits
    for_scales = 16 / spec.block_size if spec.block_size else 32 / math.prod(shape[:-1])
    return _stored_bits(op, shape, target) + for_scales


def _codes(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    blocks = values.reshape(len(scale) if scale.ndim == 3 else 1, -1, values.shape[-1])
    codes = np.empty(blocks.shape, np.int8)
    rows = max(_CHUNK_VALUES // blocks[:, 0].size, 1)
    for start in range(0, blocks.shape[1], rows):
        codes[:, start : start + rows] = np.rint(blocks[:, start : start + rows] / scale)
    return codes.reshape(values.shape)


def _stored_bits(op: Op, shape: Sequence[int], target: str) -> int:
    layout = KERNELS[op.kernel].weights
    assert layout is not None
    if op.weights.bits > 4 or (
        op.activations.mode == "static" and not layout.is_packed(op, target)
    ):
        return 8
    # Only LiteRT reads int2: in matrices with a scale for each channel, whose rows start on a byte.
    is_matrix = op.kernel == "FULLY_CONNECTED" or (len(shape) == 2 and shape[0] % 4 == 0)
    is_read = TARGETS[target].has_xnnpack and op.bits != 16 and not op.weights.block_size
    return 2 if op.weights.bits == 2 and op.weights.per_channel and is_matrix and is_read else 4


def missing_inputs(weights: FileTensor) -> int:
    """Returns how many inputs a dense layer lacks for its rows of weights to fill whole bytes.

    XNNPACK takes no other, and the built-in kernel is seven times slower.
    """
    return -weights.shape[1] % {"int4": 2, "int2": 4}.get(weights.dtype, 1)


def padded(weights: FileTensor) -> FileTensor:
    assert weights.data is not None
    codes = np.pad(weights.data, [(0, 0), (0, missing_inputs(weights))])
    return weights.like(weights.name, shape=codes.shape, data=codes)


def dequantizing(weights: FileTensor) -> Operator:
    """Returns the operator that gives weights to a float kernel."""
    floats = FileTensor(f"{weights.name}/float", weights.shape, "float32")
    if weights.block_scales is None:
        return Operator("DEQUANTIZE", [weights], [floats])
    # DEQUANTIZE takes no blocks, but a lookup of every row does.
    rows = constant(f"{weights.name}/rows", np.arange(weights.shape[0]))
    return Operator("EMBEDDING_LOOKUP", [rows, weights], [floats])
