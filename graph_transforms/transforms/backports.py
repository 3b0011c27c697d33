"""Transforms that replace ops by the older forms that old runtimes know."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from graph_transforms import editing
from graph_transforms.graph import Graph, Node
from graph_transforms.registry import Context, register

_TENSOR_ARRAY_OPS = frozenset(
    f"TensorArray{verb}V3"
    for verb in (
        "",
        "Close",
        "Concat",
        "Gather",
        "Grad",
        "Read",
        "Scatter",
        "Size",
        "Split",
        "Write",
    )
)
_LAST_TENSOR_ARRAY_V2_VERSION = 25


@register
def backport_concatv2(graph: Graph, context: Context) -> None:
    """Replaces ConcatV2 by Concat, which takes an int32 axis first."""
    for node in graph:
        if node.op == "ConcatV2":
            *values, axis = node.inputs
            if (dtype := node.attr("Tidx")) != tf.int32:
                axis = graph.add(
                    "Cast", f"{node.name}/axis", [axis], SrcT=dtype, DstT=tf.int32
                ).output()
            node.become("Concat", [axis, *values], N=len(values), T=node.attr("T"))


def _replace_flow(graph: Graph, node: Node) -> None:
    """Gives the readers of a V3 op's second output, which V2 lacks, a value that waits for it."""
    if node.output(1).uses:
        flow = graph.add_constant(f"{node.name}/replacement_flow_node", np.float32(1))
        flow.node.add_control_inputs([node])
        node.output(1).replace_uses(flow)


@register
def backport_tensor_array_v3(graph: Graph, context: Context) -> None:
    """Replaces the TensorArray V3 ops by V2, whose handles are strings."""
    nodes = [node for node in graph if node.op in _TENSOR_ARRAY_OPS]
    makers = [node for node in nodes if node.op in ("TensorArrayV3", "TensorArrayGradV3")]
    editing.retype_handles(makers, tf.string)
    for node in makers:
        _replace_flow(graph, node)
    for node in nodes:
        node.op = node.op.removesuffix("3") + "2"
        node.remove_attr("identical_element_shapes")
        node.remove_attr("_output_shapes")
    if nodes:  # TensorFlow refuses the V2 ops in a graph of a later version.
        graph.versions.producer = min(graph.versions.producer, _LAST_TENSOR_ARRAY_V2_VERSION)
