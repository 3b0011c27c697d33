"""One description for both kinds of loop: While nodes and TensorFlow 1's frames."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from graph_transforms import signatures, symbolic
from graph_transforms.control_flow import edits
from graph_transforms.control_flow.calls import Inliner
from graph_transforms.control_flow.functions import Body, Functions
from graph_transforms.control_flow.static_values import StaticValues, infer_quietly
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value, execution_order, reachable

WHILES = frozenset({"While", "StatelessWhile"})


@dataclasses.dataclass(frozen=True)
class Carried:
    """A value that enters the loop."""

    initial: Value  # Outside the loop.
    current: list[Value]  # What stands for it inside.
    following: Value | None  # Its value in the next step, or None if it never changes.


@dataclasses.dataclass(frozen=True)
class Loop:
    name: str
    carried: list[Carried]
    predicate: Value
    steps: list[Node]  # What one step runs, in execution order.
    # What the loop is made of in the graph: a While node, or all of a frame.
    parts: list[Node]
    # Each part that yields results, and the positions of these in `carried`.
    exits: dict[Node, list[int]]
    waits_for: list[Node]
    infer_shapes: Callable[[], None] = lambda: None


def find_loops(graph: Graph, bodies: dict[str, Body]) -> Iterator[Loop]:
    """Yields the outermost loops, in execution order. `bodies` caches parsed functions.

    Each is described only when it is asked for, so the caller may replace the one before.
    """
    functions = Functions(graph)
    entries: dict[str, list[Node]] = {}
    for node in graph:
        if node.op in edits.ENTERS:
            entries.setdefault(node.attr("frame_name"), []).append(node)
    frames = {name: _frame_nodes(enters) for name, enters in entries.items()}
    inside = {node for frame in frames.values() for node in frame if node.op in edits.ENTERS}
    inner = {name for name, enters in entries.items() if inside.intersection(enters)}
    in_frames = {node for frame in frames.values() for node in frame}
    order = graph.sorted_nodes()
    last = {node.attr("frame_name"): node for node in order if node.op in edits.ENTERS}
    starts = {node: name for name, node in last.items() if name not in inner}
    for node in order:
        if node.op in WHILES and node not in in_frames:
            yield _while_loop(node, functions, bodies)
        elif node in starts:
            enters = entries[starts[node]]
            if (loop := _frame_loop(graph, enters, _frame_nodes(enters))) is not None:
                yield loop


def count_steps(loop: Loop, outside: StaticValues, limit: int) -> int | None:
    """Returns how often a loop runs, or None where that depends on the graph's inputs."""
    owners = {value.node: carried for carried in loop.carried for value in carried.current}

    def sources(node: Node) -> list[Node]:
        if node in owners:
            following = owners[node].following
            return [following.node] if following else []
        return [] if node.op in symbolic.SHAPE_OPS else [value.node for value in node.inputs]

    needed = reachable([loop.predicate.node], sources)
    if any(node.op in symbolic.SHAPE_OPS for node in needed):
        loop.infer_shapes()
    counters = [c for c in loop.carried if any(value.node in needed for value in c.current)]
    arrays = [outside(counter.initial) for counter in counters]
    for count in range(limit + 1):
        inside = StaticValues({v: array for c, array in zip(counters, arrays) for v in c.current})
        goes_on = inside.integer(loop.predicate)
        if not goes_on:
            return None if goes_on is None else count
        arrays = [inside(c.following or c.current[0]) for c in counters]
    raise GraphError(
        f"The loop {loop.name!r} runs more than {limit:,} times, which is the limit for "
        "unrolling. Use shorter sequences, or a model that takes one step and carries its state."
    )


def _source(value: Value) -> Value:
    while value.node.op in ("Identity", "IdentityN"):
        value = value.node.inputs[value.index]
    return value


def _flat_body(name: str, functions: Functions, bodies: dict[str, Body]) -> Body:
    if name not in bodies:
        body = bodies[name] = functions.parse(name)
        Inliner(body.graph).inline(body.graph)
        body.graph.prune(keep=[*body.parameters, *body.effects])
    return bodies[name]


def _while_loop(node: Node, functions: Functions, bodies: dict[str, Body]) -> Loop:
    test, step = (_flat_body(node.attr(key), functions, bodies) for key in ("cond", "body"))
    counts = {len(test.parameters), len(step.parameters), len(step.graph.outputs)}
    if counts != {len(node.inputs)} or len(test.graph.outputs) != 1:
        raise GraphError(f"The functions of the loop {node.name!r} do not match its inputs.")
    carried = [
        Carried(initial, [a.output(), b.output()], None if _source(result).node is b else result)
        for initial, a, b, result in zip(
            node.inputs, test.parameters, step.parameters, step.graph.outputs
        )
    ]
    return Loop(
        node.name,
        carried,
        test.graph.outputs[0],
        step.nodes(),
        parts=[node],
        exits={node: list(range(len(carried)))},
        waits_for=list(node.control_inputs),
        infer_shapes=functools.partial(_infer_inside, node, carried, [test.graph, step.graph]),
    )


def _infer_inside(node: Node, carried: list[Carried], graphs: list[Graph]) -> None:
    for index, item in enumerate(carried):
        shape = node.output_shape(index) if item.following else item.initial.shape
        for value in item.current:
            value.node.set_attr("shape", tf.TensorShape(shape))
    for graph in graphs:
        infer_quietly(graph)


def _is_loop_switch(node: Node) -> bool:
    return node.op in signatures.SWITCHES and node.inputs[1].node.op == "LoopCond"


def _frame_nodes(enters: list[Node]) -> dict[Node, None]:
    """Returns what lies in a frame or in its inner frames, without its own Enters and Exits."""
    merges = [n for enter in enters for n in enter.consumers if n.op in signatures.MERGES]
    switches = [n for merge in merges for n in merge.consumers if _is_loop_switch(n)]
    exits = {n for switch in switches for n in switch.consumers if n.op in edits.EXITS}
    return reachable(
        (node for enter in enters for node in edits.successors(enter)),
        lambda node: [n for n in edits.successors(node) if n not in exits and n.op != "<outputs>"],
    )


def _frame_loop(graph: Graph, enters: list[Node], inside: dict[Node, None]) -> Loop | None:
    """Describes a frame as tf.while_loop builds it. Returns None for any other."""
    carried: list[Carried] = []
    exits: dict[Node, list[int]] = {}
    skeleton: dict[Node, None] = {}
    conditions: dict[Node, None] = {}
    for enter in enters:
        if enter.attr("is_constant"):
            carried.append(Carried(enter.inputs[0], [enter.output()], None))
            continue
        if len(enter.consumers) != 1 or (merge := enter.consumers[0]).op not in signatures.MERGES:
            return None
        back = [value.node for value in merge.inputs if value.node is not enter]
        if len(back) != 1 or not back[0].op.endswith("NextIteration") or merge.output(1).uses:
            return None
        switches = [node for node in merge.consumers if _is_loop_switch(node)]
        for switch in switches:
            conditions[switch.inputs[1].node] = None
            for node in switch.output(0).consumers:
                if node.op not in edits.EXITS:
                    return None
                exits[node] = [len(carried)]
        current = [merge.output(), *(switch.output(1) for switch in switches)]
        following = back[0].inputs[0]
        is_fixed = _source(following) in current
        carried.append(Carried(enter.inputs[0], current, None if is_fixed else following))
        skeleton |= dict.fromkeys([merge, back[0], *switches])
    parts = [*enters, *inside, *exits]
    is_read_from_outside = any(value.node in inside for value in graph.outputs)
    if len(conditions) != 1 or is_read_from_outside or graph.sink in inside:
        return None
    (condition,) = conditions
    skeleton[condition] = None
    if any(node not in skeleton for node in condition.consumers):
        return None
    members = set(parts)
    if any(producer not in members for node in inside for producer in node.producers):
        return None
    return Loop(
        condition.name.rpartition("/")[0] or condition.name,
        carried,
        condition.inputs[0],
        execution_order(node for node in inside if node not in skeleton),
        parts,
        exits,
        waits_for=list(dict.fromkeys(n for enter in enters for n in enter.control_inputs)),
    )
