"""Writes trained grids as the standard FakeQuant nodes that other tools read."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import affine, shapes
from graph_transforms.graph import Graph, Node, Value
from graph_transforms.transforms.linear_ops import Linear, is_constant, linear_at
from quantize.simulation import quantizers

_ON_CHANNELS = frozenset({"BiasAdd", "Add", "AddV2", "Relu", "Relu6", "FakeQuantWithMinMaxVars"})


def mark_activation(graph: Graph, x: Value, low: float, high: float, bits: int) -> None:
    high = max(high, quantizers.MIN_SPAN)
    x.replace_uses(_fake_quant(graph, "FakeQuantWithMinMaxVars", x, low, high, num_bits=bits))


def mark_weights(graph: Graph, bits: int) -> None:
    """Rounds the weights of a frozen graph whose batch norm is folded."""
    shapes.infer(graph)
    for node in graph:
        if node.op == "MatMul" and is_constant(node.inputs[1]) and not node.attr("transpose_a"):
            _make_convolution(graph, node)
        if linear := linear_at(node):
            _mark_weights(graph, linear, bits)


def _make_convolution(graph: Graph, node: Node) -> None:
    """TensorFlow's converter takes a grid for each channel from a convolution, not a MatMul."""
    x, stored = node.inputs
    weights = np.asarray(stored.constant)
    weights = weights.T if node.attr("transpose_b") else weights
    image = _rearranged(graph, "Reshape", x, [-1, 1, 1, len(weights)], Tshape=tf.int32)
    kernel = graph.add_constant(f"{node.name}/kernel", weights[None, None])
    node.become("Conv2D", [image, kernel], T=tf.float32, strides=[1] * 4, padding="VALID")
    node.specs = ()
    graph.discard([stored.node])
    last = node
    while (reader := affine.sole_reader(last.output())) and reader.op in _ON_CHANNELS:
        if not all(is_constant(y) and len(y.shape or ()) <= 1 for y in reader.inputs[1:]):
            break
        last = reader
    name = last.name
    graph.rename(last, graph.unique_name(f"{name}/image"))
    rows = _rearranged(graph, "Reshape", last.output(), [-1, weights.shape[1]], Tshape=tf.int32)
    last.output().replace_uses(rows)
    graph.rename(rows.node, name)


def _fake_quant(graph: Graph, op: str, x: Value, low: Any, high: Any, **attrs: Any) -> Value:
    name = f"{x.node.name}/{op}"
    low, high = (
        graph.add_constant(f"{name}/{end}", np.asarray(value, np.float32))
        for end, value in (("min", low), ("max", high))
    )
    return graph.add(op, name, [x, low, high], **attrs).output()


def _mark_weights(graph: Graph, linear: Linear, bits: int) -> None:
    """Rounds a linear op's weights with the standard op, which takes the channels last."""
    node, shape = linear.node, linear.weight_shape
    weights = node.inputs[linear.weight_slot]
    channels = [axis % len(shape) for axis in linear.out_axes]
    order = [axis for axis in range(len(shape)) if axis not in channels] + channels
    array = np.transpose(weights.constant, order)  # type: ignore[arg-type]
    merged = array.reshape(*array.shape[: -len(channels)], *[1] * (len(channels) - 1), -1)
    reach = np.maximum(np.abs(merged).reshape(-1, merged.shape[-1]).max(0), quantizers.MIN_SPAN)
    value = graph.add_constant(f"{node.name}/weights", merged)
    op = "FakeQuantWithMinMaxVarsPerChannel"
    value = _fake_quant(graph, op, value, -reach, reach, num_bits=bits, narrow_range=True)
    if merged.shape != array.shape:
        value = _rearranged(graph, "Reshape", value, array.shape, Tshape=tf.int32)
    if order != sorted(order):
        value = _rearranged(graph, "Transpose", value, np.argsort(order), Tperm=tf.int32)
    node.set_input(linear.weight_slot, value)
    graph.discard([weights.node])


def _rearranged(graph: Graph, op: str, x: Value, operand: Any, **types: Any) -> Value:
    name = f"{x.node.name}/{op}"
    constant = graph.add_constant(f"{name}/operand", np.array(operand, np.int32))
    return graph.add(op, name, [x, constant], T=tf.float32, **types).output()
