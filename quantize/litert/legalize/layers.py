"""Other ways to write dense layers, convolutions and sums."""

from __future__ import annotations

import math

import numpy as np

from quantize.kernels.convolution import same_padding
from quantize.litert.legalize.builder import FileBuilder, fixed, merged, rewrite, values_of
from quantize.litert.operators import FileTensor, Operator

_POINTWISE = {
    **dict.fromkeys(["stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"], 1),
    "padding": "VALID",
    "groups": 1,
}


@rewrite
def dense_on_rows(b: FileBuilder, op: Operator) -> None:
    (x, weights, *bias), (y,) = op.inputs, op.outputs
    rows = merged(y.signature[:-1])
    flat = b.reshape(x, [rows, weights.shape[1]])
    result = b.tensor(y, (rows, weights.shape[0]))
    b.finish(b.repeat(op, [flat, weights, *bias], result, keep_num_dims=False), y)


@rewrite
def dense_as_convolution(b: FileBuilder, op: Operator) -> None:
    (x, weights, bias), (y,) = op.inputs, op.outputs
    rows, (units, depth) = merged(y.signature[:-1]), weights.shape
    inputs = [b.reshape(x, [1, 1, rows, depth]), b.reshape(weights, [units, 1, 1, depth]), bias]
    convolution = Operator("CONV_2D", [], [], _POINTWISE, op.activation)
    b.finish(b.repeat(convolution, inputs, b.tensor(y, (1, 1, rows, units))), y)


def _channels(x: FileTensor, kept: slice) -> FileTensor:
    """Returns some output channels of stored weights or biases."""
    assert x.data is not None
    scale = x.scale[kept] if len(x.scale) > 1 else x.scale
    return x.like(x.name, shape=x.data[kept].shape, data=x.data[kept], scale=scale)


@rewrite
def convolution_for_each_group(b: FileBuilder, op: Operator) -> None:
    (x, weights, bias), (y,) = op.inputs, op.outputs
    groups, leading = op.attrs["groups"], y.signature[:3]
    parts = [b.tensor(x, (*x.signature[:3], weights.shape[3])) for _ in range(groups)]
    b.repeat(Operator("SPLIT", [], [], {"num_splits": groups}), [3, x], *parts)
    width = weights.shape[0] // groups
    for i, part in enumerate(parts):
        stored = [_channels(t, slice(i * width, (i + 1) * width)) for t in (weights, bias)]
        parts[i] = b.repeat(op, [part, *stored], b.tensor(y, (*leading, width)), groups=1)
    b.finish(b.concatenate(parts, 3), y)


@rewrite
def explicit_padding(b: FileBuilder, op: Operator) -> None:
    x, *stored = op.inputs
    if max(op.windows) > 1:
        sizes = fixed(x.signature[1:3])
        amounts = [[0, 0], *map(same_padding, sizes, op.windows, op.strides), [0, 0]]
        if np.any(amounts):
            shape = tuple(size and size + sum(pair) for size, pair in zip(x.signature, amounts))
            x = b.emit("PAD", [x, amounts], b.tensor(x, shape))
    b.repeat(op, [x, *stored], *op.outputs, padding="VALID")


@rewrite
def cropped_afterwards(b: FileBuilder, op: Operator) -> None:
    """A transposed convolution with SAME padding is the middle of one with VALID padding."""
    (_, weights, x, bias), (y,) = op.inputs, op.outputs
    batch, *sizes, depth = fixed(y.signature)
    starts = [pair[0] for pair in map(same_padding, sizes, op.windows, op.strides)]
    whole = [
        (size - 1) * stride + max(window, stride)
        for size, window, stride in zip(x.shape[1:3], op.windows, op.strides)
    ]
    shape = (batch, *whole, depth)
    result = b.repeat(op, [shape, weights, x, bias], b.tensor(y, shape), padding="VALID")
    b.emit("SLICE", [result, [0, *starts, 0], y.shape], y)


@rewrite
def activation_apart(b: FileBuilder, op: Operator) -> None:
    (y,) = op.outputs
    assert op.activation
    result = b.repeat(Operator(op.code, [], [], op.attrs), op.inputs, b.tensor(y))
    b.emit(op.activation, [result], y)


@rewrite
def rows_in_parts(b: FileBuilder, op: Operator) -> None:
    """Runs a kernel that works along the last axis on each half of the rows."""
    (x,), (y,) = op.inputs, op.outputs
    rows, depth = fixed([merged(x.signature[:-1]), x.signature[-1]])
    flat, parts = b.reshape(x, [rows, depth]), []
    for start, count in ((0, rows // 2), (rows // 2, rows - rows // 2)):
        part = b.emit("SLICE", [flat, [start, 0], [count, depth]], b.tensor(x, (count, depth)))
        parts.append(b.repeat(op, [part], b.tensor(y, (count, depth))))
    b.finish(b.concatenate(parts, 0), y)


@rewrite
def sum_as_mean(b: FileBuilder, op: Operator) -> None:
    """A sum has the codes of the mean, on a scale that is as many times larger as it has terms."""
    (x, axes), (y,) = op.inputs, op.outputs
    count = math.prod(fixed(x.signature[axis] for axis in values_of(axes)))
    b.copy(b.emit("MEAN", op.inputs, b.tensor(y, scale=y.scale / count), **op.attrs), y)
