"""Computes values of a graph with TensorFlow's CPU kernels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import attributes, importing, signatures
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value, reachable

_FORBIDDEN = attributes.PYTHON_OPS | {
    "WriteFile",
    "Save",
    "SaveSlices",
    "SaveV2",
    "MergeV2Checkpoints",
}


def _session_config() -> tf.compat.v1.ConfigProto:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config


def _refuse_side_effects(graph: Graph, nodes: list[Node]) -> None:
    functions = signatures.called_functions(nodes, graph.library)
    for node in (*nodes, *(inner for function in functions for inner in function.node_def)):
        if node.op in _FORBIDDEN:
            raise GraphError(
                f"Node {node.name!r} is a {node.op}, which runs Python code or writes files, so "
                "it is never run. Cut the graph to leave it out."
            )


def evaluate(
    graph: Graph, values: Iterable[Value], feeds: Mapping[Value, Any] | None = None
) -> list[np.ndarray]:
    """Returns the arrays of `values`, running only the nodes that they need."""
    values, feeds = list(values), feeds or {}
    fed = {value.node for value in feeds}

    def needs(node: Node) -> list[Node]:
        data = [value.node for value in node.inputs if value not in feeds]
        return data + [control for control in node.control_inputs if control not in fed]

    nodes = list(reachable([value.node for value in values if value not in feeds], needs))
    _refuse_side_effects(graph, nodes)
    types = {v: v.dtype or signatures.output_types(v.node, graph.library)[v.index] for v in feeds}
    imported, tensors = importing.import_nodes(graph, nodes, {v: (types[v], None) for v in feeds})
    fetches = [tensors.get(value, value.name) for value in values]
    try:
        with tf.compat.v1.Session(graph=imported, config=_session_config()) as session:
            results = session.run(fetches, {tensors[value].name: feeds[value] for value in feeds})
    except tf.errors.OpError as error:
        where = f" at {error.op.name!r}" if error.op is not None else ""
        cause = importing.first_line(error.__context__ or error)
        raise GraphError(f"Running the graph failed{where}: {cause}") from None
    return [np.asarray(r, object) if isinstance(r, bytes) else np.asarray(r) for r in results]
