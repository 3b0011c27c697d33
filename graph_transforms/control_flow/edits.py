"""Small edits that the control-flow rewrites share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tensorflow as tf

from graph_transforms import attributes, signatures
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value, reachable

ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
ROUTING = signatures.SWITCHES | ENTERS
VARIABLE_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
)


def successors(node: Node) -> list[Node]:
    return [*node.consumers, *node.control_users]


def guarded_nodes(graph: Graph) -> dict[Node, None]:
    """Returns the nodes in a Switch's branch or in a frame. A constant there needs an anchor."""
    return reachable(
        (node for node in graph if node.op in ROUTING),
        lambda node: [
            n for n in successors(node) if n.op not in EXITS and n.op not in signatures.MERGES
        ],
    )


def anchor(graph: Graph, value: Value) -> Node:
    """Returns a node that runs exactly when `value` is alive."""
    if value.node.op not in signatures.SWITCHES:
        return value.node
    return graph.add("Identity", f"{value.node.name}/taken", [value], T=value.node.attr("T"))


def joined(graph: Graph, name: str, nodes: Iterable[Node]) -> list[Node]:
    """Returns at most one node, which runs after all the given ones."""
    nodes = list(dict.fromkeys(nodes))
    if len(nodes) < 2:
        return nodes
    join = graph.add("NoOp", name)
    join.set_control_inputs(nodes)
    return [join]


def forward(
    graph: Graph,
    node: Node,
    results: Sequence[Value],
    dtypes: Sequence[tf.DType],
    after: Sequence[Node] = (),
) -> None:
    """Turns a node into an identity of `results` that waits for `after`.

    Its consumers get each result on its own, so that they do not depend on the other results.
    """
    for value in node.used_outputs:
        uses = [use for use in value.uses if use.node is not graph.sink]
        if value.index >= len(results):
            raise GraphError(f"The graph reads {value.name!r}, an output that does not exist.")
        result = results[value.index]
        if after and uses:
            name = f"{node.name}/output_{value.index}"
            result = graph.add("Identity", name, [result], T=dtypes[value.index]).output()
            result.node.set_control_inputs(after)
        value.replace_uses(result, uses)
    if len(results) == 1:
        node.become("Identity", results, T=dtypes[0])
    elif results:
        node.become("IdentityN", results, T=list(dtypes))
    else:
        node.become("NoOp")
    node.set_control_inputs(after)


def bypass(graph: Graph, identities: Iterable[Node]) -> None:
    """Removes the given Identity nodes, but for those that are outputs or have control edges."""
    for node in identities:
        is_plain = node.op == "Identity" and not node.control_inputs and not node.control_users
        if is_plain and node in graph and graph.sink not in node.consumers and node.is_used:
            node.output().replace_uses(node.inputs[0])
            graph.remove([node])


def sweep(graph: Graph, nodes: Iterable[Node]) -> None:
    """Like `Graph.discard`, but reads, random numbers and TensorArrays go too."""
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node in graph and not node.is_used and not has_effect(node.op):
            stack += node.producers
            graph.remove([node])


def has_effect(op: str) -> bool:
    """Says whether an op matters even if nothing reads it."""
    is_private = op.startswith(("TensorArray", "Random", "TruncatedNormal", "Multinomial"))
    is_private = is_private and "Queue" not in op and "Dataset" not in op
    return not (attributes.is_stateless(op) or op in VARIABLE_READS or is_private)
