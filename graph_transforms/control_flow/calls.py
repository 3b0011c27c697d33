"""Inlining of function calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms.control_flow.edits import ROUTING, forward, joined
from graph_transforms.control_flow.functions import (
    PARTITIONED_CALLS,
    Body,
    Functions,
    argument_type,
    drop_unused_functions,
)
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value

MAX_NESTING = 100
MAX_INLINED_NODES = 5_000_000


def inline_calls(graph: Graph) -> None:
    """Replaces each call by its function's nodes, named "<call>/<inner name>".

    The call's name still yields its outputs, and side effects keep their order. Calls inside the
    body of a loop or branch are inlined along with that body.

    Raises:
      GraphError: for recursion, or past `MAX_NESTING` or `MAX_INLINED_NODES`.
    """
    Inliner(graph).inline(graph)
    drop_unused_functions(graph)


class Inliner:
    """Copies functions into one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.functions = Functions(graph)
        # Among Switch and Enter nodes, a call's inputs decide whether and when its body runs.
        self._routed = any(node.op in ROUTING for node in graph)
        self._extents: dict[str, tuple[int, int]] = {}

    def inline(self, nodes: Iterable[Node]) -> list[Node]:
        """Inlines the calls among `nodes` and all that they call. Returns the new nodes."""
        calls = [node for node in nodes if self.functions.is_call(node.op)]
        if sum(self._extent(_callee(call)[0], ())[0] for call in calls) > MAX_INLINED_NODES:
            raise GraphError(
                f"Inlining the calls would add more than {MAX_INLINED_NODES:,} nodes, which is "
                "the limit. Cut the graph to the part that you need."
            )
        added: list[Node] = []
        while calls:
            call = calls.pop()
            name, attrs = _callee(call)
            results = self.functions.proto(name).signature.output_arg
            dtypes = [argument_type(result, attrs) for result in results]
            copies = self.replace(call, self.functions.body(name, attrs), call.inputs, dtypes)
            calls += [node for node in copies if self.functions.is_call(node.op)]
            added += copies
        return added

    def replace(
        self, call: Node, body: Body, arguments: Sequence[Value], dtypes: Sequence[tf.DType]
    ) -> list[Node]:
        """Makes `call` yield what `body` gives for the arguments. Returns the copied nodes."""
        if len(arguments) != len(body.parameters):
            raise GraphError(
                f"Node {call.name!r} passes {len(arguments)} values to a function that takes "
                f"{len(body.parameters)}."
            )
        graph, before = self.graph, list(call.control_inputs)
        if self._routed:
            entries = [
                graph.add("Identity", f"{call.name}/{p.name}", [argument], T=p.attr("dtype"))
                for p, argument in zip(body.parameters, arguments)
            ]
            arguments = [entry.output() for entry in entries]
            before += entries
        before = joined(graph, f"{call.name}/begin", before)

        bound = dict(zip(body.parameters, arguments))
        copies = {
            node: graph.add_copy(node, f"{call.name}/{node.name}", ())
            for node in body.graph
            if node not in bound
        }

        def outer(value: Value) -> Value:
            return bound.get(value.node) or copies[value.node].output(value.index)

        for node, copy in copies.items():
            copy.device = copy.device or call.device
            copy.set_inputs(map(outer, node.inputs))
            waits = [outer(control.output()).node for control in node.control_inputs]
            if before and self._waits_for_caller(node, bound):
                waits += before
            copy.set_control_inputs(waits)
            if colocated := node.attr("_class", None):
                _recolocate(copy, colocated, call.name, body, bound)

        after = joined(graph, f"{call.name}/end", [*before, *(copies[n] for n in body.effects)])
        forward(graph, call, [outer(value) for value in body.graph.outputs], dtypes, after)
        return list(copies.values())

    def _waits_for_caller(self, node: Node, bound: dict[Node, Value]) -> bool:
        if self._routed:
            return all(producer in bound for producer in node.producers)
        return node.op != "Const" and all(p in bound or p.op == "Const" for p in node.producers)

    def _extent(self, name: str, callers: tuple[str, ...]) -> tuple[int, int]:
        """Returns a function's node count and nesting depth, with all that it calls."""
        if name in callers:
            raise GraphError(
                f"The function {name!r} calls itself, so it cannot be inlined. Write it as a loop."
            )
        if name not in self._extents and len(callers) < MAX_NESTING:
            nodes = self.functions.proto(name).node_def
            inner = [
                self._extent(n.attr["f"].func.name if n.op in PARTITIONED_CALLS else n.op, path)
                for path in [(*callers, name)]
                for n in nodes
                if self.functions.is_call(n.op)
            ]
            self._extents[name] = (
                len(nodes) + sum(size for size, _ in inner),
                1 + max((depth for _, depth in inner), default=0),
            )
        if name not in self._extents or len(callers) + self._extents[name][1] > MAX_NESTING:
            raise GraphError(
                f"Calls are nested more than {MAX_NESTING} deep, which is the limit. Remove "
                "tf.function from the inner functions."
            )
        return self._extents[name]


def _callee(call: Node) -> tuple[str, dict[str, Any]]:
    """Returns the called function's name and the attributes that the call gives it."""
    if call.op not in PARTITIONED_CALLS:
        return call.op, {name: call.raw_attr(name) for name in call.attr_names}
    target: Any = call.raw_attr("f")
    return call.attr("f"), dict(target.func.attr)


def _recolocate(
    copy: Node, groups: list[str], prefix: str, body: Body, bound: dict[Node, Value]
) -> None:
    inner = [body.graph.nodes.get(group.removeprefix("loc:@")) for group in groups]
    names = [f"loc:@{prefix}/{node.name}" for node in inner if node and node not in bound]
    if names:
        copy.set_attr("_class", names)
    else:
        copy.remove_attr("_class")
