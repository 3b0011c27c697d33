"""One-call helpers on plain GraphDefs and NodeDefs. A GraphDef argument is never changed."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from graph_transforms import attributes, data_types, duplicates, rewriting, signatures
from graph_transforms.errors import GraphError
from graph_transforms.graph import CONTROL, Graph, GraphDef, Node, NodeDef, parse_input
from graph_transforms.patterns import Match, Pattern


def _view(node: NodeDef) -> Node:
    return Node(node.name, node.op, node)


def _with_nodes(graph_def: GraphDef, nodes: Iterable[NodeDef]) -> GraphDef:
    return GraphDef(node=nodes, library=graph_def.library, versions=graph_def.versions)


def canonical_input(name: str) -> str:
    """Returns "node:port" for a data input, and "^node" for a control input."""
    node, port = parse_input(name)
    return f"^{node}" if port == CONTROL else f"{node}:{port}"


def nodes_by_name(graph_def: GraphDef) -> dict[str, NodeDef]:
    return {node.name: node for node in graph_def.node}


def consumers_by_name(graph_def: GraphDef) -> dict[str, list[NodeDef]]:
    """Maps each node's name to the nodes that read it or wait for it, each once."""
    consumers: dict[str, list[NodeDef]] = {node.name: [] for node in graph_def.node}
    for node in graph_def.node:
        for name in dict.fromkeys(parse_input(text)[0] for text in node.input):
            consumers.setdefault(name, []).append(node)
    return consumers


def hash_node(node: NodeDef) -> int:
    """Hashes a node's name, op, device, inputs and attributes, the same in any process."""
    inputs = [canonical_input(text) for text in node.input]
    edges = [t for t in inputs if t[0] != "^"], sorted({t for t in inputs if t[0] == "^"})
    head = repr((node.name, node.op, node.device, edges)).encode()
    digest = hashlib.sha256(head + duplicates.attribute_digest(_view(node))).digest()
    return int.from_bytes(digest[:8], "little")


def get_attr(node: NodeDef, name: str) -> Any:
    """Returns an attribute, or the op's default for it, as a Python value or array."""
    return _view(node).attr(name)


def set_attr(node: NodeDef, name: str, value: Any) -> None:
    """Sets an attribute from a Python value, a tf.DType, a tf.TensorShape or an array."""
    node.attr[name].CopyFrom(attributes.encode(value))


def copy_attr(source: NodeDef, name: str, target: NodeDef, new_name: str | None = None) -> None:
    if name not in source.attr:
        raise GraphError(f"Node {source.name!r} has no attribute {name!r} to copy.")
    set_attr(target, new_name or name, source.attr[name])


def node_types(node: NodeDef) -> tuple[list[tf.DType], list[tf.DType]]:
    """Returns a node's input types and its output types."""
    return signatures.input_types(_view(node)), signatures.output_types(_view(node))


def filter_nodes(graph_def: GraphDef, keep: Callable[[NodeDef], bool]) -> GraphDef:
    """Returns the graph with only the chosen nodes. Inputs stay as they are, even dangling."""
    return _with_nodes(graph_def, filter(keep, graph_def.node))


def remove_attributes(graph_def: GraphDef, names: Iterable[str]) -> GraphDef:
    result = _with_nodes(graph_def, graph_def.node)
    for name in names:
        for node in result.node:
            if name in node.attr:
                del node.attr[name]
    return result


def sort_by_execution_order(graph_def: GraphDef) -> GraphDef:
    """Returns the graph with producers first. A loop's Merge precedes its back edge."""
    graph = Graph(graph_def)
    return graph.to_graph_def(graph.sorted_nodes())


def _renamed(text: str, renames: Mapping[str, str]) -> str:
    seen = set()
    while (key := canonical_input(text)) not in seen:
        seen.add(key)
        node, port = parse_input(text)
        if key in renames:
            text = renames[key]
        elif f"{node}:*" in renames:
            target = parse_input(renames[f"{node}:*"].removesuffix(":*"))[0]
            text = f"^{target}" if port == CONTROL else f"{target}:{port}" if port else target
        else:
            return text
    raise GraphError(f"The renames form a cycle through {text!r}.")


def rename_inputs(
    graph_def: GraphDef, renames: Mapping[str, str], skip: Iterable[str] = ()
) -> GraphDef:
    """Returns the graph with inputs rerouted, except those of the nodes named in `skip`.

    A key is one tensor, "^node", or "node:*" for every edge from a node. Renames chain.
    """
    table = {k if k.endswith(":*") else canonical_input(k): v for k, v in renames.items()}
    skipped = set(skip)
    result = _with_nodes(graph_def, graph_def.node)
    for node in result.node:
        if node.name not in skipped:
            node.input[:] = [_renamed(text, table) for text in node.input]
    return result


def find_invalid_inputs(graph_def: GraphDef) -> list[tuple[str, str]]:
    """Returns (node, input) for each input that names no node."""
    names = {node.name for node in graph_def.node}
    edges = ((node.name, text) for node in graph_def.node for text in node.input)
    return [(name, text) for name, text in edges if parse_input(text)[0] not in names]


def validate(graph_def: GraphDef) -> None:
    """Raises a GraphError for a repeated name, a dangling input, a cycle or a type conflict."""
    data_types.propagate_data_types(Graph(graph_def))


def find_matches(graph_def: GraphDef, pattern: Pattern) -> list[Match]:
    """Returns matches that share no inner node, in execution order."""
    matches = []
    taken: set[Node] = set()
    for node in Graph(graph_def).sorted_nodes():
        match = next((m for m in pattern.matches(node) if taken.isdisjoint(m.nodes)), None)
        if match is not None:
            matches.append(match)
            taken.update(match.nodes)
    return matches


def replace_matches(
    graph_def: GraphDef, pattern: Pattern, action: rewriting.Action, outputs: Iterable[str] = ()
) -> GraphDef:
    """Returns the graph with one rule applied until it declines everywhere: see `Rule`."""
    graph = Graph(graph_def, outputs)
    rewriting.rewrite(graph, [rewriting.rule(pattern)(action)], prune=False)
    return graph.to_graph_def()
