"""Rewrites the ops that TensorFlow runs on a CPU only with oneDNN, or only without it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import shapes
from graph_transforms.graph import Graph, Node, Value

_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")  # They read (sizes, filter, data).
_WINDOWED = (
    *_TRANSPOSED,
    *("Conv2D", "Conv3D", "DepthwiseConv2dNative", "DepthToSpace", "SpaceToDepth"),
    *("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"),
)


def use_portable_kernels(graph: Graph, nodes: Iterable[Node] | None = None) -> None:
    """Edits a graph that is about to be run. Every node keeps its name and its results."""
    nodes = list(graph if nodes is None else nodes)
    for node in (x for x in nodes if x.op == "Pad"):
        _unfusable_pad(graph, node)
    found = [x for x in nodes if x.op in (*_WINDOWED, "Softmax")]
    if not found:
        return
    shapes.infer_where_possible(graph, found)
    for node in found:
        if node.op == "Softmax":
            _softmax_by_rows(graph, node)
            continue
        is_transposed = node.op in _TRANSPOSED
        data, is_first = node.inputs[2 * is_transposed], node.attr("data_format")[:2] == "NC"
        depth = data.shape[1 if is_first else -1] if data.shape else None
        filters = node.inputs[1].shape if len(node.inputs) > 1 else None
        node = _channels_last(graph, node) if is_first else node
        if not filters or None in filters:
            continue
        if is_transposed and max(node.attr("dilations")) > 1:
            _spread_filter(graph, node, np.array(filters))
        elif node.op == "Conv2D" and depth and depth != filters[2]:
            _split_groups(graph, node, depth // (filters[2] or 1))


def _add(graph: Graph, node: Node, op: str, *inputs: Any, **attrs: Any) -> Node:
    """Adds a helper for a node. Inputs that are no values become int32 constants."""
    name = f"{node.name}/portable"
    values = [x if isinstance(x, Value) else graph.add_constant(name, np.int32(x)) for x in inputs]
    return graph.add(op, name, values, **attrs)


def _unfusable_pad(graph: Graph, node: Node) -> None:
    """oneDNN fuses a Pad into the convolution after it, and forgets the padding of channels."""
    paddings, dtype = node.inputs[1].constant, node.attr("T")
    if paddings is not None and len(paddings) > 3 and paddings[[0, -1]].any():
        zero = graph.add_constant(f"{node.name}/portable", np.zeros((), dtype.as_numpy_dtype))
        node.become("PadV2", [*node.inputs, zero], T=dtype, Tpaddings=node.attr("Tpaddings"))


def _softmax_by_rows(graph: Graph, node: Node) -> None:
    """oneDNN's takes five axes at most."""
    (x,), dtype = node.inputs, node.attr("T")
    if x.shape and len(x.shape) > 5 and x.shape[-1]:
        rows = _add(graph, node, "Reshape", x, [-1, x.shape[-1]], T=dtype).output()
        inputs = [_add(graph, node, op, y, T=dtype) for op, y in (("Softmax", rows), ("Shape", x))]
        node.become("Reshape", [y.output() for y in inputs], T=dtype)


def _channels_last(graph: Graph, node: Node) -> Node:
    """Turns the node into a transpose of a new one, which it returns."""
    layout, dtype, inputs = node.attr("data_format"), node.attr("T"), list(node.inputs)
    order = [0, *range(2, len(layout)), 1]
    slot = 2 * (node.op in _TRANSPOSED)
    inputs[slot] = _add(graph, node, "Transpose", inputs[slot], order, T=dtype).output()
    if slot:
        types = {"Tparams": tf.int32, "Tindices": tf.int32, "Taxis": tf.int32}
        inputs[0] = _add(graph, node, "GatherV2", inputs[0], order, 0, **types).output()
    inner = graph.add_copy(node, f"{node.name}/portable", inputs)
    inner.remove_attr("_output_shapes")
    inner.set_attr("data_format", "".join(layout[axis] for axis in order))
    for name in ("strides", "dilations", "ksize", "explicit_paddings"):
        if values := inner.attr(name, None):
            inner.set_attr(name, np.reshape(values, (len(order), -1))[order].ravel().tolist())
    back = graph.add_constant(f"{node.name}/portable", np.int32(np.argsort(order)))
    node.become("Transpose", [inner.output(), back], T=dtype)
    return inner


def _spread_filter(graph: Graph, node: Node, shape: np.ndarray) -> None:
    """Puts zeros between a filter's taps, in place of the dilation."""
    rates, filters, dtype = node.attr("dilations"), node.inputs[1], node.attr("T")
    zeros = [[0, int(axis < len(shape) - 2)] for axis in range(len(shape))]
    filters = _add(graph, node, "Pad", filters, zeros, T=dtype).output()
    for axis, rate in enumerate(rates[1:-1]):
        places = np.arange((shape[axis] - 1) * rate + 1)
        taps = np.where(places % rate, shape[axis], places // rate)
        types = {"Tparams": dtype, "Tindices": tf.int32, "Taxis": tf.int32}
        filters = _add(graph, node, "GatherV2", filters, taps, axis, **types).output()
    node.set_input(1, filters)
    node.set_attr("dilations", [1] * len(rates))


def _split_groups(graph: Graph, node: Node, groups: int) -> None:
    """TensorFlow fuses a convolution with its bias, into a kernel that has no groups."""
    dtype = node.attr("T")
    splits = [_add(graph, node, "Split", 3, x, T=dtype, num_split=groups) for x in node.inputs]
    parts = [
        graph.add_copy(node, f"{node.name}/portable", [split.output(i) for split in splits])
        for i in range(groups)
    ]
    for part in parts:
        part.remove_attr("_output_shapes")
    axis = graph.add_constant(f"{node.name}/portable", np.int32(3))
    node.become("ConcatV2", [*(part.output() for part in parts), axis], T=dtype, N=groups)
