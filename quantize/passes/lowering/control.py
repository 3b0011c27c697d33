"""Finds what cannot be cut into integer steps: loops, branches, and sizes that follow the data."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable

import tensorflow as tf

from graph_transforms import attributes, importing, signatures
from graph_transforms.attributes import Shape
from graph_transforms.control_flow.loops import Loop, find_loops
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value, reachable

_PROBE_SIZE = 7
_SIZED_BY_DATA = re.compile(
    r"Where|Unique.*|NonMaxSuppression.*|DynamicPartition|ListDiff|Decode.*|Segment.*|"
    r"(?!Dense).*Bincount|StringSplit.*|Ragged.*|CTC.*Decoder"
)
# The ops whose result's shape is read from integer operands.
_SIZED_BY_OPERAND = re.compile(
    r"Reshape|(Strided)?Slice|Range|LinSpace|Fill|Tile|(Mirror)?Pad(V2)?|Resize.*|BroadcastTo|"
    r"TopKV2|SplitV|Tensor(List|Array).*|DenseBincount"
)


def unrolling_hint(ops: Iterable[str]) -> str:
    """Returns the remedy, as a further sentence, if some of the op types belong to a loop."""
    if not any(re.match("Tensor(Array|List)|(Stateless)?While", op) for op in ops):
        return ""
    return (
        " A loop over a size that is open, such as `tf.map_fn` over the batch, is unrolled if "
        "`input_shapes` gives that size."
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


def settle_loop_shapes(graph: Graph, needed: Collection[Node]) -> set[Value]:
    """Infers the shapes in and after the needed nodes' loops. Returns the results that grow.

    TensorFlow knows no shapes in a Switch-style loop, and a While is loaded with sizes left open.
    """
    settled: dict[Value, tuple[tf.DType, Shape | None]] = {}
    growing: set[Value] = set()
    has_loops = any(node.op in ("While", "StatelessWhile", "LoopCond") for node in needed)
    for loop in find_loops(graph, {}) if has_loops else ():
        if not any(node in needed for node in loop.exits):
            continue
        after = _shapes_after_a_step(graph, loop)
        for node, places in loop.exits.items():
            for value, place in zip(results(node), places):
                first, then = loop.carried[place].initial.shape, after[place]
                if first is None or then is None or len(first) != len(then) or is_handle(value):
                    continue
                pairs = list(zip(_probed(first), then))
                if any(new not in (old, None) for old, new in pairs):
                    growing.add(value)
                kept = tuple(n if old == new else None for n, (old, new) in zip(first, pairs))
                settled[value] = value.dtype, kept
        imported, _ = importing.import_nodes(graph, list(graph), settled)
        for node in graph:
            node.specs = [
                settled.get(node.output(i), (y.dtype.base_dtype, attributes.shape_tuple(y.shape)))
                for i, y in enumerate(imported.get_operation_by_name(node.name).outputs)
            ]
        if (node := loop.parts[0]).op.endswith("While"):
            node.set_attr("output_shapes", [tf.TensorShape(shape) for _, shape in node.specs])
    return growing


def _probed(shape: Shape) -> Shape:
    return tuple(_PROBE_SIZE if size is None else size for size in shape)


def _shapes_after_a_step(graph: Graph, loop: Loop) -> list[Shape | None]:
    """Returns the shapes of a loop's values after one step, with a number for each open size."""
    first = [None if c.initial.shape is None else _probed(c.initial.shape) for c in loop.carried]
    read = {value for node in loop.steps for value in node.inputs}
    read.update(item.following for item in loop.carried if item.following)
    stand_ins = {
        value: (item.initial.dtype, shape)
        for item, shape in zip(loop.carried, first)
        for value in item.current
        if value in read
    }
    try:
        imported, given = importing.import_nodes(graph, loop.steps, stand_ins)
    except GraphError:  # The step does not take that number.
        return [None if item.following else shape for item, shape in zip(loop.carried, first)]

    def inferred(value: Value) -> Shape | None:
        tensor = given[value] if value in given else imported.get_tensor_by_name(value.name)
        return attributes.shape_tuple(tensor.shape)

    return [inferred(c.following) if c.following else s for c, s in zip(loop.carried, first)]


def results(node: Node) -> list[Value]:
    """Returns all of a node's outputs. `used_outputs` would miss one that only the caller reads."""
    return [node.output(index) for index in range(len(node.specs))]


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
    nodes: Iterable[Node],
    inputs: Collection[Value],
    growing: Collection[Value],
    is_static: Callable[[Value], bool],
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
        for value in results(node) if limits else ():
            limit = 0 if value in growing else min(limits)
            if value.shape is None or value.shape.count(None) > limit:
                found[value] = limit
    return found.keys() - set(inputs)


def _may_follow_data(node: Node, is_static: Callable[[Value], bool]) -> bool:
    if node.op in signatures.CONTROL_FLOW or attributes.function_attrs(node.op):
        return True
    if not _SIZED_BY_OPERAND.fullmatch(node.op):
        return False
    sizes = node.inputs if node.op in ("Range", "Fill") or "Tensor" in node.op else node.inputs[1:]
    return not all(map(is_static, sizes))
