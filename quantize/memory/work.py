"""Counts the arithmetic in a file."""

from __future__ import annotations

import math
from collections.abc import Iterable

from quantize.litert.operators import ABSENT, Operator


def _trip_count(loop: Operator) -> int:
    """Returns how often a loop runs if it counts from one constant up to another, or else 1."""
    for callee in loop.calls.values():
        starts = dict(zip(callee.inputs, loop.inputs))
        for op in callee.operators:
            if op.code == "LESS" and op.outputs == callee.outputs and op.reads("int32"):
                start, end = (starts.get(x, x).data for x in op.inputs)
                if start is not None and end is not None:
                    return int(end.ravel().view("int32")[0] - start.ravel().view("int32")[0])
    return 1


def macs(op: Operator) -> int:
    """Returns the multiply-accumulates of one run, those over a convolution's padding included."""
    if op.calls:
        counts = [total_macs(callee.operators) for callee in op.calls.values()]
        return sum(counts) * _trip_count(op) if op.code == "WHILE" else max(counts)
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
