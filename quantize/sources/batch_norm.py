"""Writes fused batch norm as arithmetic, so that every batch norm has one form in training."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from graph_transforms.affine import FUSED_BATCH_NORMS
from graph_transforms.graph import Graph, Node, Value


def expand_fused_norms(graph: Graph) -> None:
    for node in graph:
        if node.op in FUSED_BATCH_NORMS and all(value.index < 3 for value in node.used_outputs):
            _expand(graph, node)
    graph.prune()


def _expand(graph: Graph, node: Node) -> None:
    def op(kind: str, name: str, *operands: object, **attrs: object) -> Value:
        name = f"{node.name}/{name}"
        inputs = [
            item if isinstance(item, Value) else graph.add_constant(f"{name}/operand", item)
            for item in operands
        ]
        return graph.add(kind, name, inputs, **(attrs or {"T": tf.float32})).output()

    def reshape(name: str, value: Value, shape: list[int]) -> Value:
        return op("Reshape", name, value, np.array(shape, np.int32), T=tf.float32, Tshape=tf.int32)

    def count(value: Value) -> Value:
        size = op("Size", "size", value, T=tf.float32, out_type=tf.int32)
        return op("Cast", "count", size, SrcT=tf.int32, DstT=tf.float32)

    x, gamma, beta, mean, variance = node.inputs
    layout = node.attr("data_format")

    def along_channels(name: str, value: Value) -> Value:
        shape = [-1 if axis == "C" else 1 for axis in layout]
        return value if layout.endswith("C") else reshape(name, value, shape)

    moving = [mean, variance]
    if node.attr("is_training"):
        axes = np.array([i for i, axis in enumerate(layout) if axis != "C"], np.int32)
        types = {"T": tf.float32, "Tidx": tf.int32}
        center = op("Mean", "center", x, axes, keep_dims=True, **types)
        mean = reshape("mean", center, [-1])
        variance = op("Mean", "variance", op("SquaredDifference", "gap", x, center), axes, **types)
        samples = op("RealDiv", "samples", count(x), count(gamma))
        freedom = op("Maximum", "freedom", op("Sub", "less", samples, np.float32(1)), np.float32(1))
        batch = [mean, op("Mul", "unbiased", variance, op("RealDiv", "bessel", samples, freedom))]
        rate = np.float32(node.attr("exponential_avg_factor"))
        moving = [
            op("AddV2", "moving", op("Mul", "old", old, 1 - rate), op("Mul", "new", new, rate))
            if rate != 1
            else new
            for old, new in zip(moving, batch)
        ]
    padded = op("AddV2", "padded", variance, np.float32(node.attr("epsilon")))
    scale = op("Mul", "scale", op("Rsqrt", "rsqrt", padded), gamma)
    shift = op("Sub", "shift", beta, op("Mul", "offset", mean, scale))
    scaled = op("Mul", "mul", x, along_channels("scales", scale))
    results = [op("AddV2", "add", scaled, along_channels("shifts", shift)), *moving]
    for value in node.used_outputs:
        value.replace_uses(results[value.index])
