"""Transforms that change names, op types, attributes and devices, but no edges."""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterator

from graph_transforms import attributes, data_types
from graph_transforms.graph import Graph, Node
from graph_transforms.registry import Context, register

_NAME_CHARACTERS = string.digits + string.ascii_lowercase + string.ascii_uppercase


def _nodes_with(graph: Graph, attribute: str, op: str | None) -> list[Node]:
    return [node for node in graph if op in (None, node.op) and node.has_attr(attribute)]


@register
def add_default_attributes(graph: Graph, context: Context) -> None:
    """Writes out each attribute that a node leaves at its op's default."""
    for node in graph:
        for name, default in attributes.default_attrs(node.op).items():
            if not node.has_attr(name):
                node.set_attr(name, default)


@register
def remove_attribute(
    graph: Graph, context: Context, attribute_name: str, op_name: str | None = None
) -> None:
    """Removes an attribute from all nodes, or from those of one op type."""
    for node in _nodes_with(graph, attribute_name, op_name):
        node.remove_attr(attribute_name)


@register
def rename_attribute(
    graph: Graph,
    context: Context,
    old_attribute_name: str,
    new_attribute_name: str,
    op_name: str | None = None,
) -> None:
    """Renames an attribute of all nodes, or of those of one op type."""
    for node in _nodes_with(graph, old_attribute_name, op_name):
        value = node.raw_attr(old_attribute_name)
        node.remove_attr(old_attribute_name)
        node.set_attr(new_attribute_name, value)


@register
def rename_op(graph: Graph, context: Context, old_op_name: str, new_op_name: str) -> None:
    """Changes one op type into another."""
    for node in graph:
        if node.op == old_op_name:
            node.op = new_op_name


@register
def rename_node(graph: Graph, context: Context, old_node_name: str, new_node_name: str) -> None:
    """Renames one node."""
    graph.rename(graph.node(old_node_name), new_node_name)


def _short_names() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(_NAME_CHARACTERS, repeat=length))


@register
def obfuscate_names(graph: Graph, context: Context) -> None:
    """Gives every node but the inputs and outputs a short, meaningless name."""
    declared = context.declared(graph)
    kept = {node.name for node in declared}
    names = (name for name in _short_names() if name not in kept)
    graph.rename_all(dict(zip([node for node in graph if node not in declared], names)))


@register
def remove_device(graph: Graph, context: Context) -> None:
    """Clears every node's device."""
    set_device(graph, context)


@register
def set_device(graph: Graph, context: Context, device: str = "", if_default: bool = False) -> None:
    """Sets the device of all nodes, or of those that have none."""
    for node in graph:
        if not (if_default and node.device):
            node.device = device


@register
def propagate_data_types(graph: Graph, context: Context) -> None:
    """Checks the type of every edge, and records each node's in `_output_types`."""
    for node, dtypes in data_types.propagate_data_types(graph).items():
        node.set_attr("_output_types", dtypes)
