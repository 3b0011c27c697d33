"""Takes from an attention layer's keys what they all have in common.

That part adds one number to a whole row of scores, which the softmax ignores. In pretrained
transformers it can be ten times the rest, and would set the scores' range.
"""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from quantize.analysis.channels import read_in_training, sole_users
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.kernels.linear import MILD_MASK
from quantize.passes.compilation import Compilation
from quantize.simulation.executor import batches


def centre_keys(c: Compilation) -> LoweredGraph:
    """The mean key of the first samples is taken from the layer's bias."""
    graph = c.graph
    paths = [path for op in graph.ops if op.kernel == "SOFTMAX" and (path := _from_keys(c, op))]
    if not paths:
        return graph
    layers, pinned = sole_users(graph), set[str]().union(*read_in_training(c.program, graph))
    pinned.update(graph.expression_uses)
    paths = [
        path
        for path in paths
        if path[0] in layers and pinned.isdisjoint(op.outputs[0].name for op in path[:-1])
    ]
    keys, means = {path[0].outputs[0] for path in paths}, {}

    def record(tensor: Tensor, value: tf.Tensor) -> None:
        if tensor in keys:
            means[tensor] = np.nan_to_num(np.mean(value, tuple(range(tensor.rank - 1))))

    executor = c.executor()
    executor.run(next(batches(c.program, c.samples)), record)
    executor.forget_weights()
    changes: dict[Op, list[Op]] = {}
    for layer, *rest in paths:
        x, weights, bias = layer.inputs
        shifted = layer.replace(
            inputs=(x, weights, c.tuning.add("shift", -means[layer.outputs[0]]) + bias)
        )
        names = {op.outputs[0]: op.outputs[0].derived("centred") for op in (layer, *rest[:-1])}
        changes |= {layer: [shifted.renamed(names)]} | {op: [op.renamed(names)] for op in rest}
    return graph.replaced(changes)


def _from_keys(c: Compilation, softmax: Op) -> list[Op]:
    """Returns the ops from the layer that makes the keys up to a softmax, if there is one."""

    def walk(reader: Op, x: Tensor, axis: int, is_key: bool) -> list[Op]:
        """`axis` is the one of `x` along which the keys lie."""
        op = c.graph.producers.get(x)
        if not op or op.activation or len(op.outputs) > 1 or c.graph.sole_reader(x) is not reader:
            return []
        if op.kernel == "FULLY_CONNECTED" and is_key:
            return [op] if axis < x.rank - 1 else []
        for source, its_axis in _sources(c, op, axis, is_key):
            if found := walk(op, source, its_axis, is_key or op.kernel == "BATCH_MATMUL"):
                return [*found, op]
        return []

    (x,) = softmax.tensors
    return [*path, softmax] if x.is_real and (path := walk(softmax, x, x.rank - 1, False)) else []


def _sources(c: Compilation, op: Op, axis: int, is_key: bool) -> list[tuple[Tensor, int]]:
    """Returns the operands, with their axes, of which a shift that is constant along that axis
    gives such a shift of the result."""
    (y,), x = op.outputs, op.tensors[0]
    alike = [(t, axis) for t in op.tensors if t.is_real and t.shape == y.shape]
    if op.kernel == "TRANSPOSE":
        return [(x, int(c.evaluate(op.expressions[0])[axis]))]
    if KERNELS[op.kernel].only_reshapes:
        before, after = x.shape[axis + 1 :], y.shape[axis + 1 :]
        if None not in after and x.rank == 2 and x.shape[1] == math.prod(filter(None, after)):
            return [(x, 0)]
        is_kept = x.shape[: axis + 1] == y.shape[: axis + 1] and None not in (*before, *after)
        return [(x, axis)] if is_kept else []
    if op.kernel != "ADD" and c.graph.reads_shapes(op):
        return []
    if op.kernel == "MUL" and op.expressions:
        return alike if np.size(c.evaluate(op.expressions[0])) == 1 else []
    if is_key or len(set(op.tensors)) < len(op.tensors):
        return []
    if op.kernel == "SELECT_V2" and op.expressions:
        return alike if np.max(c.evaluate(op.expressions[-1])) < MILD_MASK else []
    if op.kernel == "BATCH_MATMUL" and len(op.tensors) == 2 and axis >= y.rank - 2:
        side = axis - (y.rank - 2)
        keys = op.tensors[side]
        return [(keys, keys.rank - 2 + (side ^ bool(op.attrs["adj_y" if side else "adj_x"])))]
    return alike if op.kernel == "ADD" else []
