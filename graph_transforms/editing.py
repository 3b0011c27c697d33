"""Edits that keep control edges right, and so keep each node in its branch and loop frame."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from graph_transforms import signatures
from graph_transforms.graph import Graph, Node, Value, reachable

_CARRIERS = frozenset({"Identity", "Enter", "Exit", "Switch", "Merge", "NextIteration"})


def is_output(graph: Graph, node: Node) -> bool:
    """Says whether a graph output is one of this node's values, so that its name must stay."""
    return any(use.node is graph.sink for value in node.used_outputs for use in value.uses)


def wait_for(node: Node, others: Sequence[Node]) -> None:
    """Adds control inputs, but for those that a data input implies."""
    if others:
        read = () if node.op in signatures.MERGES else {value.node for value in node.inputs}
        node.add_control_inputs(other for other in others if other not in read)


def obstacle_to_bypass(graph: Graph, node: Node) -> str | None:
    """Returns why the node's readers cannot read its first input instead, if they cannot."""
    if is_output(graph, node):
        return "it is an output"
    if not node.inputs or any(value.index for value in node.used_outputs):
        return "it has no input for each output that is read"
    if node.control_users and node.inputs[0].node.op in signatures.SWITCHES:
        return "it marks a branch"  # A Switch itself runs whichever branch is taken.
    if node.control_inputs and any(n.op in signatures.MERGES for n in node.consumers):
        return "a Merge cannot take over its control inputs"
    return None


def bypass(graph: Graph, node: Node) -> None:
    """Removes a node. Its readers read its first input, and wait for what it waited for."""
    source, waits = node.inputs[0], node.control_inputs
    for reader, slot in list(node.output().uses):
        reader.set_input(slot, source)
        wait_for(reader, waits)
    for user in node.control_users:
        wait_for(user, [source.node, *waits])
    graph.remove([node])


def absorb_identity(graph: Graph, identity: Node) -> None:
    """Removes an Identity and gives its name to its producer, if it is that node's one reader."""
    source, name = identity.inputs[0], identity.name
    if source.index or len(source.uses) > 1 or identity.control_inputs:
        return
    if source.node.op in signatures.CONTROL_FLOW:
        return
    identity.output().replace_uses(source)
    identity.hand_over_control_users([source.node])
    graph.remove([identity])
    graph.rename(source.node, name)


def retype_handles(makers: Iterable[Node], dtype: tf.DType) -> list[Node]:
    """Sets the type of the ops that only pass on the makers' first outputs. Returns them all."""

    def carriers(node: Node) -> list[Node]:
        values = node.used_outputs if node.op == "Switch" else [node.output()]
        return [use.node for value in values for use in value.uses if use.node.op in _CARRIERS]

    nodes = list(reachable(makers, carriers))
    for node in nodes:
        if node.op in _CARRIERS:
            node.set_attr("T", dtype)
            node.remove_attr("_output_shapes")
    return nodes


def waits_of_constants(constants: Iterable[Value]) -> list[Node]:
    """Returns the control inputs of constants, and of the Identity nodes that they come by."""
    waits: list[Node] = []
    for value in constants:
        waits += value.node.control_inputs
        while value.node.op == "Identity":
            value = value.node.inputs[0]
            waits += value.node.control_inputs
    return waits


def derived_constant(graph: Graph, name: str, array: np.ndarray, sources: Sequence[Value]) -> Value:
    """Adds a constant that runs where and when the constants that it is made from do."""
    value = graph.add_constant(name, array)
    value.node.add_control_inputs(waits_of_constants(sources))
    value.node.device = sources[0].node.device
    return value


def constant_beside(graph: Graph, name: str, array: np.ndarray, anchor: Value | None) -> Value:
    """Adds a constant that can meet `anchor` in one op. Only a graph with loops needs one."""
    value = graph.add_constant(name, array)
    if anchor is not None:
        source = anchor.node.constant_source()
        value.node.add_control_inputs(waits_of_constants([anchor]) if source else [anchor.node])
    return value


def untangle_biases(graph: Graph) -> None:
    """Gives a new bias to each BiasAdd whose constant has come to wait for its convolution.

    TensorFlow's oneDNN pass fuses the two ops, which would make that edge a cycle.
    """
    for node in [node for node in graph.nodes.values() if node.op == "BiasAdd"]:
        conv, bias = node.inputs[0].node, node.inputs[-1]
        if "Conv" not in conv.op or not conv.control_users or (array := bias.constant) is None:
            continue
        if conv in (waits := waits_of_constants([bias])):
            new = constant_beside(graph, f"{node.name}/bias", array, conv.inputs[1])
            new.node.add_control_inputs(other for other in waits if other is not conv)
            node.set_input(1, new)
            graph.discard([bias.node])


def replace_constant(graph: Graph, node: Node, slot: int, array: np.ndarray) -> None:
    """Gives one input of a node a new constant. Other readers of the old one keep it."""
    old = node.inputs[slot]
    source = old.node.constant_source()
    name = (source or old.node).name
    new = derived_constant(graph, f"{name}_folded", array, [old])
    node.set_input(slot, new)
    graph.discard([old.node])
    if name not in graph.nodes:
        graph.rename(new.node, name)
