"""Finds what cannot be cut into integer steps: loops, branches, and sizes that follow the data."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable

import tensorflow as tf

from graph_transforms import attributes, signatures
from graph_transforms.graph import Graph, Node, Value, reachable

_SIZED_BY_DATA = re.compile(
    r"Where|Unique.*|NonMaxSuppression.*|DynamicPartition|ListDiff|Decode.*|Segment.*|.*Bincount|"
    r"StringSplit.*|Ragged.*|CTC.*Decoder"
)
# The ops whose result's shape is read from integer operands.
_SIZED_BY_OPERAND = re.compile(
    r"Reshape|(Strided)?Slice|Range|LinSpace|Fill|Tile|(Mirror)?Pad(V2)?|Resize.*|BroadcastTo|"
    r"TopKV2|SplitV|Tensor(List|Array).*"
)


def guarded(graph: Graph) -> set[Node]:
    """Returns the nodes whose results exist only inside a Switch-style loop or branch."""
    if not any(node.op in signatures.CONTROL_FLOW for node in graph.nodes.values()):
        return set()
    depths: dict[Node, int] = {}
    for node in graph.sorted_nodes():
        depth = max((depths.get(producer, 0) for producer in node.producers), default=0)
        sources = {producer.op.removeprefix("Ref") for producer in node.producers}
        op = node.op.removeprefix("Ref")
        if op == "Enter" or (node.op in signatures.SWITCHES and "LoopCond" not in sources):
            depth += 1
        elif op == "Exit" or (op == "Merge" and "NextIteration" not in sources):
            depth -= 1
        depths[node] = max(depth, 0)
    return {node for node, depth in depths.items() if depth}


def is_handle(value: Value) -> bool:
    return value.dtype in (tf.resource, tf.variant)


def clumps(edges: Iterable[tuple[Node, Node]]) -> list[list[Node]]:
    """Returns the groups of nodes that the edges connect."""
    neighbours: dict[Node, list[Node]] = {}
    for first, second in edges:
        neighbours.setdefault(first, []).append(second)
        neighbours.setdefault(second, []).append(first)
    groups, seen = [], set()
    for node in neighbours:
        if node not in seen:
            groups.append(list(reachable([node], neighbours.__getitem__)))
            seen.update(groups[-1])
    return groups


def loose(
    nodes: Iterable[Node], inputs: Collection[Value], is_static: Callable[[Value], bool]
) -> set[Value]:
    """Returns the values whose shapes the inputs' shapes do not settle. `nodes` are in order.

    Shape inference cannot tell an open batch size from a size that follows the data. So where an
    op may give either, its result counts only if it has more open sizes than the model's inputs.
    """
    allowed = max(((value.shape or ()).count(None) for value in inputs), default=0)
    found: dict[Value, int] = {}  # With the number of open sizes that would be no sign of it.
    for node in nodes:
        limits = [found[value] for value in node.inputs if value in found]
        if _SIZED_BY_DATA.fullmatch(node.op):
            limits.append(0)
        elif _may_follow_data(node, is_static):
            limits.append(allowed)
        for value in node.used_outputs if limits else ():
            if value.shape is None or value.shape.count(None) > min(limits):
                found[value] = min(limits)
    return found.keys() - set(inputs)


def _may_follow_data(node: Node, is_static: Callable[[Value], bool]) -> bool:
    if node.op in signatures.CONTROL_FLOW or attributes.function_attrs(node.op):
        return True
    if not _SIZED_BY_OPERAND.fullmatch(node.op):
        return False
    sizes = node.inputs if node.op in ("Range", "Fill") or "Tensor" in node.op else node.inputs[1:]
    return not all(map(is_static, sizes))
