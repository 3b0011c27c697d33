"""Hands part of a graph view to TensorFlow, to infer shapes or to compute values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from graph_transforms import attributes, signatures
from graph_transforms.attributes import Shape
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, GraphDef, Node, NodeDef, Value

# Recorded shapes may be stale, and placement has no bearing on results.
_IGNORED_ATTRS = ("_output_shapes", "_class")


def _write_placeholder(proto: NodeDef, name: str, dtype: tf.DType, shape: Shape | None) -> None:
    proto.name, proto.op = name, "Placeholder"
    proto.attr["dtype"].type = dtype.as_datatype_enum
    proto.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())


def first_line(error: Exception) -> str:
    """Returns the cause in one of TensorFlow's messages, without its stack trace."""
    lines = [line.strip() for line in getattr(error, "message", str(error)).splitlines()]
    noise = ("Graph execution error", "Detected at", "File ", "Node: ")
    return next((line for line in lines if line and not line.startswith(noise)), "")[:600]


def import_nodes(
    graph: Graph,
    nodes: Sequence[Node],
    stand_ins: Mapping[Value, tuple[tf.DType, Shape | None]],
) -> tuple[tf.Graph, dict[Value, tf.Tensor]]:
    """Returns a tf.Graph of `nodes`, and the placeholder that stands in for each given value."""
    graph_def = GraphDef(versions=graph.versions)
    graph_def.library.function.extend(signatures.called_functions(nodes, graph.library))
    result_shapes = {
        function.signature.name: function.attr[signatures.RESULT_SHAPES]
        for function in graph_def.library.function
        if signatures.is_opaque(function)
    }
    included = set(nodes)
    names: dict[Value, str] = {}
    for value, (dtype, shape) in stand_ins.items():
        is_whole = value.index == 0 and value.node not in included
        stem = f"{value.node.name}/stand_in_{value.index}"
        names[value] = value.node.name if is_whole else graph.unique_name(stem)
        _write_placeholder(graph_def.node.add(), names[value], dtype, shape)
    for node in nodes:
        if attributes.op_def(node.op) is None:
            signatures.definition(node, graph.library)
        proto = graph_def.node.add()
        node.write(proto)
        proto.device = ""
        for key in _IGNORED_ATTRS:
            if key in proto.attr:
                del proto.attr[key]
        if node.op in result_shapes:
            proto.attr["_output_shapes"].CopyFrom(result_shapes[node.op])
        for slot, value in enumerate(node.inputs):
            if value in names:
                proto.input[slot] = names[value]
        if node.control_inputs:
            del proto.input[len(node.inputs) :]
            proto.input.extend(f"^{n.name}" for n in node.control_inputs if n in included)
    with tf.Graph().as_default() as imported:
        try:
            tf.import_graph_def(graph_def, name="")
        except (ValueError, tf.errors.OpError) as error:
            raise GraphError(
                f"TensorFlow rejects the graph: {first_line(error)} "
                "Check the types and shapes of the inputs."
            ) from None
    return imported, {v: imported.get_tensor_by_name(f"{name}:0") for v, name in names.items()}
