"""Cuts a graph at its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from graph_transforms.attributes import Shape
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value, parse_input, reachable

# Before this GraphDef version, a placeholder's scalar shape stood for an unknown one.
_SCALAR_PLACEHOLDER_VERSION = 22


def _allow_scalar_placeholders(graph: Graph) -> None:
    if graph.versions.producer < _SCALAR_PLACEHOLDER_VERSION:
        graph.versions.producer = _SCALAR_PLACEHOLDER_VERSION
        for node in graph:
            if node.op == "Placeholder" and node.attr("shape") == ():
                node.set_attr("shape", tf.TensorShape(None))


def follow(graph: Graph, name: str) -> str:
    """Returns the name under which an input is fed, which an earlier `cut` may have changed."""
    node, port = parse_input(name)
    own, fed = graph.nodes.get(node), graph.nodes.get(f"{node}_{port}")
    if own is None:
        is_cut = port > 0
    else:
        is_cut = not graph.value(name).uses and (port > 0 or own.op != "Placeholder")
    return fed.name if fed and fed.op == "Placeholder" and is_cut else name


def cut(graph: Graph, inputs: Mapping[str, tuple[tf.DType, Shape | None]]) -> list[Value]:
    """Makes each named tensor a Placeholder, and removes what the outputs no longer need.

    Returns the placeholders, in order; they stay even if nothing reads them. One for port 0
    takes its node's name, unless the node is still needed. Others are named "<node>_<port>".
    """
    if any(shape == () for _, shape in inputs.values()):
        _allow_scalar_placeholders(graph)
    originals = [graph.value(name) for name in inputs]
    placeholders: dict[Value, Node] = {}
    for value, (dtype, shape) in zip(originals, inputs.values()):
        if value not in placeholders:
            name = f"{value.node.name}_{value.index}"
            try:
                sizes = tf.TensorShape(shape)
            except (TypeError, ValueError):
                raise GraphError(f"{value.node.name!r} cannot have the shape {shape!r}.") from None
            node = graph.add("Placeholder", name, dtype=dtype, shape=sizes)
            node.specs = [(dtype, None if shape is None else tuple(shape))]
            value.replace_uses(node.output())
            placeholders[value] = node
    # Waiting for a fed node means waiting for nothing, as it does in a session.
    fed = {value.node for value in originals}
    for user in dict.fromkeys(user for value in originals for user in value.node.control_users):
        user.set_control_inputs(node for node in user.control_inputs if node not in fed)
    _drop_ordering_edges(graph, originals)
    graph.prune(keep=placeholders.values())
    for value, node in placeholders.items():
        if value.index == 0 and value.node not in graph:
            graph.rename(node, value.node.name)
    return [placeholders[value].output() for value in originals]


def _drop_ordering_edges(graph: Graph, cut_values: list[Value]) -> None:
    """Drops the control edges that alone would keep the part before the cut alive."""

    def data_producers(node: Node) -> list[Node]:
        return [value.node for value in node.inputs]

    before = reachable([value.node for value in cut_values], data_producers)
    needed = reachable([graph.sink], data_producers)
    unwanted = dict.fromkeys(node for node in before if node not in needed)
    for user in dict.fromkeys(user for node in unwanted for user in node.control_users):
        user.set_control_inputs(node for node in user.control_inputs if node not in unwanted)
