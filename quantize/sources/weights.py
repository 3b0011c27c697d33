"""Tells a frozen graph's weights from its other constants, and the reverse for ranges."""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import tensorflow as tf

from graph_transforms.affine import FUSED_BATCH_NORMS
from graph_transforms.graph import Graph, Node, Use, reachable
from quantize.ir.program import Variable
from quantize.sources.source import Draft
from quantize.sources.stateless import freeze

# The input slots that take a kernel or a table.
_KERNEL_SLOTS = {
    **dict.fromkeys(("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative"), (1,)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), (1,)),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"), (0, 1)),
    **dict.fromkeys(("Gather", "GatherV2"), (0,)),
}
_VECTOR_SLOTS = {"BiasAdd": (1,), "BiasAddV1": (1,), **dict.fromkeys(FUSED_BATCH_NORMS, (1, 2))}
# Past other ops, a vector is more likely to be anchors or a unit of measure than learned.
_WITHIN_A_LAYER = {
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Neg", "Abs", "Maximum", "Minimum", "Relu", "Relu6"),
    *("Mean", "SquaredDifference", "Rsqrt", "Reshape", "Squeeze", "BatchToSpaceND", "DepthToSpace"),
    *_VECTOR_SLOTS,
}
_ELEMENTWISE = ("Add", "AddV2", "Mul")
_MASKED = -1e4  # An additive mask holds this or less.


def layer_results(graph: Graph) -> dict[Node, None]:
    """Returns all that follows a layer. Of a cell's first state it may fold, yet is no bias."""
    return reachable((n for n in graph if n.op in _KERNEL_SLOTS), lambda node: node.consumers)


def promote_weights(draft: Draft, results: Container[Node]) -> None:
    """Makes trainable variables of the constants that serve as weights.

    `results` is `layer_results` from before constants were folded.
    """
    graph = draft.graph
    in_layers = reachable(
        (node for node in graph if node.op in _KERNEL_SLOTS and not _moves_data(node)),
        lambda node: [n for n in node.consumers if n.op in _WITHIN_A_LAYER or is_fake_quant(n)],
    )
    copies: dict[tuple[tuple[int, ...], bytes], Node] = {}
    for node in graph:
        if node.op != "Const" or node.attr("dtype") != tf.float32 or node.control_inputs:
            continue
        shape = node.output().shape or ()
        uses = [use for use in node.output().uses if _is_weight(use, shape, in_layers)]
        if not uses:
            continue
        value = node.attr("value")
        is_operand = all(use.node.op in _ELEMENTWISE for use in uses)
        if is_operand and (node in results or value.min() <= _MASKED):
            continue
        # Equal values are one weight that freezing or unrolling copied, unless they are untrained.
        key = (value.shape, value.tobytes())
        if key in copies and (value != value.flat[0]).any():
            node.output().replace_uses(copies[key].output(), uses)
            continue
        if len(uses) < len(node.output().uses):
            shared, node = node, graph.add_copy(node, node.name, ())
            shared.output().replace_uses(node.output(), uses)
        node.become("Placeholder", (), dtype=tf.float32, shape=tf.TensorShape(shape))
        draft.variables[node.name] = Variable(node.name, node.name, np.array(value), True)
        copies[key] = node
    graph.prune()


def _moves_data(node: Node) -> bool:
    """Says whether a gather reads no table. After framing comes a window, which is not learned."""
    return node.op.startswith("Gather") and node.inputs[0].node.op == "Reshape"


def is_fake_quant(node: Node) -> bool:
    return node.op.startswith(("FakeQuant", "QuantizeAndDequantize"))


def _is_weight(use: Use, shape: tuple[int | None, ...], in_layers: dict[Node, None]) -> bool:
    node, slot = use
    if not shape or 0 in shape:
        return False
    if is_fake_quant(node) or node.op == "Enter":
        return slot == 0 and any(_is_weight(u, shape, in_layers) for u in node.output().uses)
    if slot in _KERNEL_SLOTS.get(node.op, ()):
        return len(shape) > 1
    if slot in _VECTOR_SLOTS.get(node.op, ()):
        return True
    if node.op not in _ELEMENTWISE:
        return False
    other = node.inputs[1 - slot].node
    long_axes = sum(size != 1 for size in shape)
    is_lone_bias = not long_axes and node.op != "Mul" and other.op in _KERNEL_SLOTS
    return is_lone_bias or (long_axes == 1 and other in in_layers)


def freeze_ranges(draft: Draft) -> None:
    """Makes constants of the variables that FakeQuant nodes read as their ranges."""
    for node in draft.graph:
        if is_fake_quant(node):
            for value in node.inputs[1:]:
                if value.node.op == "Placeholder" and value.node.name in draft.variables:
                    freeze(draft, value.node)
