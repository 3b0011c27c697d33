"""Removes operators that concrete shapes show to be needless. No value changes."""

from __future__ import annotations

import collections
import dataclasses

import numpy as np

from quantize.kernels import kernels_where
from quantize.kernels.convolution import same_padding
from quantize.litert.operators import FileGraph, FileTensor, Operator, constant

_RESHAPES = kernels_where(lambda kernel: kernel.only_reshapes)
_REDUCTIONS = kernels_where(lambda kernel: kernel.reduces)


def reshape(x: FileTensor, y: FileTensor) -> Operator:
    return Operator("RESHAPE", [x, constant("shape", y.shape)], [y])


def _parameter(op: Operator) -> np.ndarray:
    assert op.inputs[1].data is not None
    return op.inputs[1].data


def _keeps_order(op: Operator) -> bool:
    if op.code == "TRANSPOSE":
        moved = [axis for axis in _parameter(op) if op.inputs[0].shape[axis] != 1]
        return moved == sorted(moved)
    return op.code in _RESHAPES


def _merged(op: Operator, before: Operator | None) -> Operator:
    """Returns `op`, reading past the operator before it where one can do the work of both."""
    if before and op.code == before.code == "TRANSPOSE":
        permutation = constant("permutation", _parameter(before)[_parameter(op)])
        op, before = Operator("TRANSPOSE", [before.inputs[0], permutation], op.outputs), None
    if _keeps_order(op):
        source = before.inputs[0] if before and before.code == "RESHAPE" else op.inputs[0]
        return reshape(source, op.outputs[0])
    if (
        op.code == "FULLY_CONNECTED"
        and not op.is_wide
        and not any(np.any(bias.data) for bias in op.inputs[2:])
    ):
        # At 16 bits tflite-micro takes its accumulator's width from the bias, so that one stays.
        return dataclasses.replace(op, inputs=op.inputs[:2])
    is_convolution = op.code in ("CONV_2D", "DEPTHWISE_CONV_2D") and op.attrs["padding"] == "VALID"
    # Ethos-U takes larger strides with VALID padding only.
    is_short = is_convolution and max(op.attrs["stride_h"], op.attrs["stride_w"]) <= 3
    if is_short and before and before.code == "PAD":
        x, window = before.inputs[0], op.inputs[1].shape
        same = [
            same_padding(
                x.shape[i],
                (window[i] - 1) * op.attrs[f"dilation_{c}_factor"] + 1,
                op.attrs[f"stride_{c}"],
            )
            for i, c in ((1, "h"), (2, "w"))
        ]
        if _parameter(before).tolist() == [[0, 0], *same, [0, 0]]:
            attrs = {**op.attrs, "padding": "SAME"}
            return Operator(op.code, [x, *op.inputs[1:]], op.outputs, attrs, op.activation)
    return op


def _with_result_shape(op: Operator, before: Operator, first: Operator | None) -> Operator:
    """Returns a RESHAPE, or else the operator before it, if that can keep its input's axes."""
    (y,), x = op.outputs, before.inputs[0]
    if before.code in _REDUCTIONS:
        if y.shape == tuple(1 if i in _parameter(before) else n for i, n in enumerate(x.shape)):
            return dataclasses.replace(before, outputs=[y], attrs={"keep_dims": True})
    elif before.code == "FULLY_CONNECTED":
        inner, x = x.shape[-1:], first.inputs[0] if first and first.code == "RESHAPE" else x
        if 2 <= len(x.shape) <= 4 and x.shape == (*y.shape[:-1], *inner):
            attrs = {"keep_num_dims": len(x.shape) != 2}
            return Operator(before.code, [x, *before.inputs[1:]], [y], attrs, before.activation)
    return op


def tidy(graph: FileGraph) -> None:
    """Merges reshapes, transposes and padding, in a graph whose shapes are all fixed."""
    producers: dict[FileTensor, Operator] = {}
    same: dict[FileTensor, FileTensor] = {}
    kept = []
    uses = collections.Counter([*graph.outputs, *(x for op in graph.operators for x in op.inputs)])
    for op in graph.operators:
        op.inputs = [same.get(x, x) for x in op.inputs]
        op = _merged(op, producers.get(op.inputs[0]))
        if op.code == "RESHAPE" and op.inputs[0].shape == op.outputs[0].shape:
            same[op.outputs[0]] = op.inputs[0]
            uses[op.inputs[0]] += uses[op.outputs[0]] - 1
        else:
            before = producers.get(op.inputs[0])
            if op.code == "RESHAPE" and before and uses[op.inputs[0]] == 1:
                op = _with_result_shape(op, before, producers.get(before.inputs[0]))
            producers.update(dict.fromkeys(op.outputs, op))
            kept.append(op)
    graph.outputs = [same.get(y, y) for y in graph.outputs]
    needed = set(graph.outputs)
    graph.operators = []
    for op in reversed(kept):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            graph.operators.append(op)
    graph.operators.reverse()


def with_fewer_records(graph: FileGraph) -> FileGraph:
    """Returns a graph in which dense layers flatten their own inputs, and equal shapes are one.

    In tflite-micro each op and each tensor takes RAM, even a constant.
    """
    shapes: dict[tuple[tuple[int, ...], bytes], FileTensor] = {}

    def shared(x: FileTensor) -> FileTensor:
        if x.data is None or x.dtype != "int32" or x.is_quantized:
            return x
        return shapes.setdefault((x.shape, x.data.tobytes()), x)

    graph = graph.copy()
    for op in graph.operators:
        op.inputs = list(map(shared, op.inputs))
    uses = collections.Counter([*graph.outputs, *(x for op in graph.operators for x in op.inputs)])
    reshapes = {op.outputs[0]: op for op in graph.operators if op.code == "RESHAPE"}
    needless = set()
    for op in graph.operators:
        if op.code == "FULLY_CONNECTED" and len(op.outputs[0].shape) == 2 and not op.tables:
            x, *rest = op.inputs
            if x in reshapes and uses[x] == 1 and not op.attrs["keep_num_dims"]:
                op.inputs = [reshapes[x].inputs[0], *rest]
                needless.add(reshapes[x])
    graph.operators = [op for op in graph.operators if op not in needless]
    return graph
