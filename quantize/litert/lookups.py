"""Looks rows up in a dense layer's weights, in integers. LiteRT's own op would give floats."""

from __future__ import annotations

import numpy as np

from quantize.litert.operators import FileTensor, Operator

_LARGEST_CODE = 127


def integer_lookup(ids: FileTensor, weights: FileTensor, y: FileTensor) -> list[Operator]:
    """Multiplies each row's codes by its scale. The codes share the weights' buffer."""

    def gather(table: FileTensor) -> Operator:
        rows = table.like(f"{table.name}/rows", shape=(*ids.shape, table.shape[1]), data=None)
        return Operator("GATHER", [table, ids], [rows], {"axis": 0, "batch_dims": 0})

    unit = np.full(1, 1 / _LARGEST_CODE, np.float32)
    peaks = np.resize(weights.scale, (weights.shape[0], 1)) * _LARGEST_CODE
    limits = np.iinfo(y.dtype)
    lowest = limits.min if y.dtype == "int8" else 0  # At 16 bits, the zero point must be 0.
    scale = np.full(1, peaks.max() / (limits.max - lowest), np.float32)
    scales = FileTensor(f"{y.name}/scales", peaks.shape, y.dtype, scale, lowest)
    scales.data = scales.encode(peaks)
    operators = [gather(scales), gather(weights.like(f"{y.name}/codes", scale=unit, axis=0))]
    if y.dtype == "int16":
        (codes,) = operators[-1].outputs
        wide = codes.like(f"{codes.name}/int16", dtype="int16", scale=unit / 256)
        operators.append(Operator("QUANTIZE", [codes], [wide]))
    return [*operators, Operator("MUL", [*operators[-1].outputs, *operators[0].outputs], [y])]
