"""Merges nodes that compute the same thing."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable

from graph_transforms import attributes, signatures
from graph_transforms.graph import Graph, Node

_IGNORED_ATTRS = frozenset({"_output_shapes", "_class"})


def attribute_digest(node: Node) -> bytes:
    """Returns a digest of a node's attributes, with defaults filled in and tensors by value."""
    defaults = attributes.default_attrs(node.op)
    digest = hashlib.sha256()
    for name in node.attr_names:
        if name in _IGNORED_ATTRS:
            continue
        if node.op == "Const" and name == "value" and node.attr("dtype").is_numeric:
            array = node.attr(name)
            data = str(array.shape).encode() + array.tobytes()
        elif (attr := node.raw_attr(name)) is None or attr == defaults.get(name):
            continue
        else:
            data = attr.SerializeToString(deterministic=True)
        digest.update(f"{name}:{len(data)}:".encode())
        digest.update(data)
    return digest.digest()


def merge_duplicates(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> None:
    """Makes the readers of equal stateless nodes read the first. Outputs keep their names.

    Nodes for which `keep` is true take no part.
    """
    outputs = {value.node for value in graph.outputs}
    firsts: dict[Hashable, Node] = {}
    for node in graph.sorted_nodes():
        if not signatures.is_pure(node) or keep(node):
            continue
        edges = tuple(node.inputs), frozenset(node.control_inputs)
        first = firsts.setdefault((node.op, node.device, edges, attribute_digest(node)), node)
        if first is node or node in outputs:
            continue
        for value in node.used_outputs:
            value.replace_uses(first.output(value.index))
        for user in list(node.control_users):
            user.add_control_inputs([first])
        graph.remove([node])
