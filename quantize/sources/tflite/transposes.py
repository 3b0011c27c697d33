"""Cancels the transposes that a channels-first source leaves between its convolutions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from quantize.kernels.table import kernels_where
from quantize.litert.operators import FileGraph, FileTensor, Operator
from quantize.sources.tflite.constants import constant, is_activation
from quantize.sources.tflite.translation import ELEMENTWISE, needed

Order = tuple[int, ...]
_REDUCTIONS = kernels_where(lambda kernel: kernel.reduces)
# Their constant operands of rank one or more have an entry for each axis.
_BY_AXIS = ("PAD", "PADV2", "MIRROR_PAD", "SLICE", "TILE")


def cancel(graph: FileGraph) -> list[Operator]:
    """Moves each transpose past the operators that work in any layout, if fewer then remain."""
    views: dict[FileTensor, tuple[FileTensor, Order]] = {}  # A tensor as another's transpose.
    operators: list[Operator] = []
    for op in graph.operators:
        order = next((views[x][1] for x in op.inputs if x in views), None)
        if op.code == "TRANSPOSE" and op.inputs[1].data is not None:
            x = op.inputs[0]
            x, before = views.get(x, (x, tuple(range(len(x.shape)))))
            sources, order = [x], tuple(before[axis] for axis in op.inputs[1].data)
        elif order and (moved := _ahead(op, order, views)):
            added, order = moved
            operators += added
            sources = added[-1].outputs
        else:
            operators.append(op)
            continue
        for x, y in zip(sources, op.outputs):
            operators.append(transpose(x, order, y))
            if list(order) != sorted(order):
                views[y] = x, order
    operators = needed(operators, graph.inputs, graph.outputs)
    return min(graph.operators, operators, key=_values_moved)


def transpose(x: FileTensor, order: Sequence[int], y: FileTensor) -> Operator:
    if list(order) == sorted(order):
        return Operator("IDENTITY", [x], [y])
    return Operator("TRANSPOSE", [x, constant(order)], [y])


def permuted(tensor: FileTensor, order: Sequence[int]) -> FileTensor:
    """Returns a new tensor with the shape of a transpose."""
    shape = tuple(tensor.shape[axis] for axis in order)
    open_axes = tuple(i for i, axis in enumerate(order) if axis in tensor.open_axes)
    return tensor.like(tensor.name, shape=shape, open_axes=open_axes)


def _long_axes(tensor: FileTensor) -> int:
    return sum(size != 1 for size in tensor.shape)


def _values_moved(operators: Sequence[Operator]) -> int:
    moved = (op.inputs[0] for op in operators if op.code == "TRANSPOSE")
    return sum(math.prod(x.shape) for x in moved if _long_axes(x) > 1)


def _ahead(
    op: Operator, order: Order, views: Mapping[FileTensor, tuple[FileTensor, Order]]
) -> tuple[list[Operator], Order] | None:
    """Returns an operator as it runs before its input's transpose, and its result's transpose."""
    back, attrs, added = np.argsort(order), dict(op.attrs), []
    inputs = [views[x][0] if x in views and views[x][1] == order else x for x in op.inputs]
    others = [slot for slot, x in enumerate(op.inputs) if inputs[slot] is x]
    is_joined = op.code in ELEMENTWISE or op.code == "CONCATENATION"
    if not is_joined and any(inputs[slot].data is None for slot in others):
        return None
    for slot in others:
        x = inputs[slot]
        if not is_joined or not is_activation(x):
            assert x.data is not None
            if is_joined and x.data.ndim:
                inputs[slot] = constant(np.array(x.data, ndmin=len(order)).transpose(back), x.dtype)
            elif op.code in _BY_AXIS and x.data.ndim:
                inputs[slot] = constant(x.data[back], x.dtype)
        elif len(x.shape) == len(order) and _long_axes(x) <= 1:  # A gate, say. No value moves.
            inputs[slot] = permuted(x, back.tolist())
            added.append(transpose(x, back.tolist(), inputs[slot]))
        else:
            return None
    if op.code == "CONCATENATION":
        attrs["axis"] = order[attrs.get("axis", 0)]
    elif op.code in (*_REDUCTIONS, "SPLIT", "SPLIT_V"):
        slot = 0 if op.code == "SPLIT" else -1
        axes = np.take(order, np.asarray(inputs[slot].data))
        inputs[slot] = constant(axes)
        if op.code in _REDUCTIONS and not attrs.get("keep_dims"):
            kept = [axis for axis in order if axis not in axes]
            order = tuple(sorted(kept).index(axis) for axis in kept)
    elif not is_joined and op.code not in _BY_AXIS:
        return None
    if any(len(y.shape) != len(order) for y in op.outputs):
        return None
    outputs = [permuted(y, np.argsort(order).tolist()) for y in op.outputs]
    return [*added, dataclasses.replace(op, inputs=inputs, outputs=outputs, attrs=attrs)], order
