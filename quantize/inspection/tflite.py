"""Reads and runs a `.tflite` file, whichever tool wrote it."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Sequence

import numpy as np

from quantize.litert.decoding import DecodedFile
from quantize.litert.decoding import is_tflite as is_tflite
from quantize.litert.operators import ABSENT, FileTensor, Operator
from quantize.litert.signatures import joined

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED")


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def bits_of(tensor: FileTensor) -> int:
    return int("".join(filter(str.isdigit, tensor.dtype)) or 8)


def is_float(tensor: FileTensor) -> bool:
    return "float" in tensor.dtype or "complex" in tensor.dtype


def weights_of(op: Operator) -> FileTensor | None:
    is_weighted = op.code in _WEIGHTED and op.inputs[1].data is not None
    return op.inputs[1] if is_weighted else None


def weight_bits(weights: FileTensor) -> int:
    """Returns the width that weights use, which may be less than they are stored in."""
    assert weights.data is not None
    if weights.dtype not in ("int8", "int4"):
        return bits_of(weights)
    codes = weights.data.view(np.int8)
    if weights.dtype == "int4":
        codes = np.concatenate([codes >> 4, codes << 4 >> 4])
    return max(2, max(int(codes.max()), -1 - int(codes.min())).bit_length() + 1)


def kernel_of(op: Operator) -> str:
    return "+".join(filter(None, [op.code, op.activation]))


class File(DecodedFile):
    """The main graph of a file, with its operators' absent operands left out."""

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        super().__init__(source, joined)  # One call of it runs every signature.
        main, *others = self.graphs
        self.operators, self.inputs, self.outputs = main.operators, main.inputs, main.outputs
        self.nested = [op for graph in others for op in graph.operators]  # In loops and branches.
        for op in (*self.operators, *self.nested):
            op.inputs = [x for x in op.inputs if x is not ABSENT]
        self.tensors = self.indexed[0]
        self.numbers = {tensor: i for i, tensor in enumerate(self.tensors)}
        self.open_shapes = {tensor: tensor.signature for tensor in self.tensors}
        # What callers know the inputs and outputs by.
        self.names = {
            x: name for name, x in (*self.main.inputs.items(), *self.main.outputs.items())
        }
        self.producers = {y: op for op in self.operators for y in op.outputs}
        self.readers = collections.defaultdict(list)
        for op in self.operators:
            for x in dict.fromkeys(op.inputs):
                self.readers[x].append(op)

    def takes(self, tensor: FileTensor, shape: Sequence[int]) -> bool:
        """Says whether a tensor has this shape but for axes of size 1, or can be resized to it."""
        allowed = self.open_shapes[tensor]
        is_open = len(shape) == len(allowed) and all(a in (None, n) for a, n in zip(allowed, shape))
        return is_open or squeezed(shape) == squeezed(tensor.shape)

    def before_dequantize(self, tensor: FileTensor) -> FileTensor:
        op = self.producers.get(tensor)
        return op.inputs[0] if op and op.code == "DEQUANTIZE" else tensor

    def float_operators(self) -> list[Operator]:
        """Returns the operators that compute in float. Converting at its ends is not computing."""
        return [
            op
            for op in (*self.operators, *self.nested)
            if op.code not in ("QUANTIZE", "DEQUANTIZE")
            and any(map(is_float, (*op.inputs, *op.outputs)))
        ]

    def peak_bytes(self) -> int:
        """Returns the most bytes of activations that are in use at once."""
        born = dict.fromkeys(self.inputs, 0)
        last = dict(born)
        for i, op in enumerate(self.operators):
            born.update(dict.fromkeys(op.outputs, i))
            last.update(dict.fromkeys((*op.inputs, *op.outputs), i))
        last.update(dict.fromkeys(self.outputs, len(self.operators)))
        changes = np.zeros(len(self.operators) + 2, np.int64)
        for tensor, start in born.items():
            size = math.prod(tensor.shape) * bits_of(tensor) // 8
            changes[start] += size
            changes[last[tensor] + 1] -= size
        return int(changes.cumsum().max())
