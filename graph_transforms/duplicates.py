"""Merges nodes that compute the same thing."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable

from graph_transforms import attributes, signatures
from graph_transforms.graph import Graph, Node
from graph_transforms.shapes import element_count

_IGNORED_ATTRS = frozenset({"_output_shapes", "_output_types", "_class"})


def _is_huge_fill(node: Node) -> bool:
    return (element_count(node.output_shape(0)) or 0) > 2**20 and node.is_abridged_constant()


def attribute_digest(node: Node) -> bytes:
    """Returns a digest of a node's attributes, with defaults filled in and tensors by value."""
    defaults = attributes.default_attrs(node.op)
    digest = hashlib.sha256()
    for name in node.attr_names:
        if name in _IGNORED_ATTRS:
            continue
        if (
            node.op == "Const"
            and name == "value"
            and node.attr("dtype").is_numeric
            and not _is_huge_fill(node)
        ):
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
    outputs = {value.node for value in graph.outputs} or {n for n in graph if not n.is_used}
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
        node.hand_over_control_users([first])
        graph.remove([node])
