"""Follows the time axis through the operators that treat each frame alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantize.kernels.table import kernels_where
from quantize.litert.operators import FileTensor, Operator

REDUCING = kernels_where(lambda kernel: kernel.reduces) | {"ARG_MAX", "ARG_MIN"}
_BROADCASTING = kernels_where(lambda kernel: kernel.elementwise) | {"DEQUANTIZE", "BATCH_MATMUL"}
_OVER_LAST_AXIS = frozenset({"FULLY_CONNECTED", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"})


def result_axis(op: Operator, axes: Mapping[FileTensor, int]) -> int | None:
    """Returns the results' time axis, if each frame of them needs that frame of the operands only.

    `axes` has the time axis of each operand that is a stream.
    """
    (x, axis), rank = next(iter(axes.items())), len(op.outputs[0].shape)
    if op.code in _BROADCASTING:
        return _broadcast(op, axes)
    if op.code in ("CONCATENATION", "PACK"):
        joined = op.attrs["axis"] % rank
        if any(axes.get(part) != axis for part in op.inputs):
            return None
        return axis + (joined <= axis) if op.code == "PACK" else None if joined == axis else axis
    if op.code == "GATHER" and list(axes) == op.inputs[1:] and not op.attrs["batch_dims"]:
        return axis + op.attrs["axis"]
    parameters: list[Any] = [other.data for other in op.inputs if other is not x]
    if any(parameter is None for parameter in parameters):
        return None
    if op.code in _OVER_LAST_AXIS:
        is_kept = axis < len(x.shape) - 1 and x.shape[:-1] == op.outputs[0].shape[:-1]
        return axis if is_kept else None
    if op.code == "TRANSPOSE":
        return np.ravel(parameters[0]).tolist().index(axis)
    if op.code == "TILE":
        return axis if np.ravel(parameters[0])[axis] == 1 else None
    if op.code in ("UNPACK", "GATHER"):
        worked = [op.attrs["axis"] % len(x.shape)]
    elif op.code in (*REDUCING, "SPLIT", "SPLIT_V", "REVERSE_V2", "CUMSUM"):
        worked = (np.ravel(parameters[-1]) % len(x.shape)).tolist()
    else:
        return None
    growth = (rank - len(x.shape)) // len(set(worked))  # For each axis that it works on.
    return None if axis in worked else axis + growth * sum(int(i < axis) for i in set(worked))


def _broadcast(op: Operator, axes: Mapping[FileTensor, int]) -> int | None:
    from_end = {axis - len(x.shape) for x, axis in axes.items()}
    axis = from_end.pop()
    others = [x for x in op.inputs if x not in axes]
    if op.code == "BATCH_MATMUL" and axis >= -2:
        has_rows = others == op.inputs[1:] and axis == (-1 if op.attrs.get("adj_x") else -2)
        return len(op.outputs[0].shape) - 2 if has_rows else None
    if from_end or any(len(x.shape) >= -axis and x.shape[axis] != 1 for x in others):
        return None
    return len(op.outputs[0].shape) + axis
