"""Other ways to write kernels that a runtime lacks at some width, by way of int32."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.kernels import KERNELS
from quantize.litert.legalize.builder import FileBuilder, rewrite
from quantize.litert.operators import FileTensor, Operator
from quantize.simulation import quantizers

_SEGMENT = 128  # The 16-bit kernels interpolate between entries that are this many codes apart.
# From here on, a table of every code is at most twice the tensor's size, and far quicker.
_LARGE_TENSOR = 2**15


@rewrite
def quantize_from_int32(b: FileBuilder, op: Operator) -> None:
    (x,), (y,) = op.inputs, op.outputs
    b.emit("QUANTIZE", [b.emit("CAST", [x], b.tensor(x, dtype="int32"))], y)


@rewrite
def on_int32_codes(b: FileBuilder, op: Operator) -> None:
    """Suits kernels whose operands share one scale, as the order of codes is that of values."""
    (y,) = op.outputs
    inputs = [b.codes(x) if x.dtype in ("int8", "uint8", "int16") else x for x in op.inputs]
    if y.is_quantized:
        result = b.tensor(y, dtype="int32", scale=None, zero_point=0)
        b.emit("CAST", [b.repeat(op, inputs, result)], y)
    else:
        b.repeat(op, inputs, y)


def _results_by_code(op: Operator) -> np.ndarray:
    """Returns the code that a function's kernel gives for each code, from the lowest."""
    (x,), (y,), kernel = op.inputs, op.outputs, KERNELS[op.code]
    limits = np.iinfo(x.dtype)
    levels = tf.constant(x.decode(np.arange(limits.min, limits.max + 1)))
    function = functools.partial(kernel.compute, **op.attrs)
    if not op.is_wide:
        return y.encode(function(levels))
    source, result = (quantizers.Grid(None, None, t.scale[0], 0, 16) for t in (x, y))
    return y.encode(quantizers.interpolate(function, kernel.undefined, levels, source, result))


@rewrite
def table_lookup(b: FileBuilder, op: Operator) -> None:
    (x,), (y,), results = op.inputs, op.outputs, _results_by_code(op)
    codes = b.codes(x)

    def apply(code: str, *inputs: Any) -> FileTensor:
        return b.emit(code, inputs, b.tensor(codes))

    def gather(table: FileTensor, places: FileTensor, into: FileTensor) -> FileTensor:
        return b.emit("GATHER", [table, places], into, axis=0, batch_dims=0)

    def stored(entries: np.ndarray) -> FileTensor:
        return y.like(f"{y.name}/table", shape=entries.shape, data=entries, open_axes=())

    places = apply("ADD", codes, len(results) // 2)
    if not op.is_wide or math.prod(x.shape) >= _LARGE_TENSOR:
        gather(stored(results), places, y)
        return
    ends = results[::_SEGMENT].astype(np.int32)
    last_rise = round((int(results[-1]) - ends[-1]) * _SEGMENT / (_SEGMENT - 1))
    table = stored(np.append(ends, np.clip(ends[-1] + last_rise, -32768, 32767)).astype(np.int16))
    segment = apply("FLOOR_DIV", places, _SEGMENT)
    left, right = (
        b.codes(gather(table, place, b.tensor(y))) for place in (segment, apply("ADD", segment, 1))
    )
    rise = apply("MUL", apply("SUB", right, left), apply("FLOOR_MOD", places, _SEGMENT))
    rounded = apply("FLOOR_DIV", apply("ADD", rise, _SEGMENT // 2), _SEGMENT)
    b.emit("CAST", [apply("ADD", left, rounded)], y)
