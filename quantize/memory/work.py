"""Counts the arithmetic in a file."""

from __future__ import annotations

import math
from collections.abc import Iterable

from quantize.litert.operators import ABSENT, Operator


def macs(op: Operator) -> int:
    """Returns the multiply-accumulates of one run, those over a convolution's padding included."""
    if op.calls:  # A loop whose length depends on the data counts as one turn.
        counts = [total_macs(callee.operators) for callee in op.calls.values()]
        return sum(counts) * op.attrs.get("steps", 1) if op.code == "WHILE" else max(counts)
    results = math.prod(op.outputs[0].shape) if op.outputs else 0
    match op.code:
        case "CONV_2D" | "FULLY_CONNECTED":
            return results * math.prod(op.inputs[1].shape[1:])
        case "DEPTHWISE_CONV_2D":
            return results * math.prod(op.inputs[1].shape[:3])
        case "TRANSPOSE_CONV":
            return math.prod(op.inputs[2].shape[:3]) * math.prod(op.inputs[1].shape)
        case "BATCH_MATMUL":
            return results * op.inputs[0].shape[-2 if op.attrs.get("adj_x") else -1]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            weights = sum(math.prod(x.shape) for x in op.inputs[1:9] if x is not ABSENT)
            return math.prod(op.inputs[0].shape[:-1]) * weights
    return 0


def total_macs(operators: Iterable[Operator]) -> int:
    return sum(map(macs, operators))


def total_work(operators: Iterable[Operator]) -> int:
    """Returns the multiply-accumulates, plus one for each value that an op writes or copies."""
    return sum(macs(op) + sum(math.prod(y.shape) for y in op.outputs) for op in operators)
