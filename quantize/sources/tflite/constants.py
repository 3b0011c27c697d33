"""Gives a float file's constants their values, from float16 and sparse storage too."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.litert import operators
from quantize.litert.operators import ABSENT, FileGraph, FileTensor


def unpack_constants(graph: FileGraph) -> None:
    """Makes each constant's `data` a dense array, and drops the operators that only unpack one."""
    made = {y for op in graph.operators for y in op.outputs}
    for tensor in graph.tensors:
        is_empty = 0 in tensor.shape and tensor not in made and tensor not in graph.inputs
        if tensor.data is not None or is_empty:
            tensor.data = _values(tensor)
    kept = []
    for op in graph.operators:
        if op.code in ("DEQUANTIZE", "DENSIFY") and op.inputs[0].data is not None:
            op.outputs[0].data = op.inputs[0].data
        else:
            kept.append(op)
    graph.operators = kept


def constant(value: Any, dtype: str | None = None) -> FileTensor:
    is_real = np.asarray(value).dtype.kind == "f"
    return operators.constant("constant", value, "float32" if is_real else dtype or "int32")


def is_activation(tensor: FileTensor) -> bool:
    return tensor.data is None and tensor is not ABSENT


def _values(tensor: FileTensor) -> np.ndarray:
    dtype = tf.as_dtype(tensor.dtype)
    flat = np.frombuffer(b"" if tensor.data is None else tensor.data, dtype.as_numpy_dtype)
    flat = flat.astype(np.float32, copy=False) if dtype.is_floating else flat
    if tensor.table.sparsity:
        return _densified(flat, tensor.shape, tensor.table.sparsity)
    return flat[: math.prod(tensor.shape)].reshape(tensor.shape)


def _densified(values: np.ndarray, shape: tuple[int, ...], sparsity: Any) -> np.ndarray:
    """The values lie in a tree with a level for each axis, then for each axis of a block."""
    paths = np.zeros((1, 0), np.int64)  # For each node of the current level.
    for level in sparsity.dimMetadata:
        if level.arraySegments is None:
            counts, places = level.denseSize, np.tile(np.arange(level.denseSize), len(paths))
        else:
            counts, places = np.diff(level.arraySegments.values), level.arrayIndices.values
        paths = np.column_stack([np.repeat(paths, counts, axis=0), places])
    order = list(sparsity.traversalOrder)
    indices = [paths[:, order.index(axis)] for axis in range(len(shape))]
    for block, axis in enumerate(() if sparsity.blockMap is None else sparsity.blockMap):
        level = order.index(len(shape) + block)
        indices[axis] = indices[axis] * sparsity.dimMetadata[level].denseSize + paths[:, level]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(indices)] = values
    return dense
