"""Removal of the branches that a constant predicate never takes."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from graph_transforms import signatures
from graph_transforms.control_flow import edits
from graph_transforms.control_flow.calls import MAX_INLINED_NODES, MAX_NESTING, Inliner
from graph_transforms.control_flow.functions import drop_unused_functions
from graph_transforms.control_flow.static_values import StaticValues, infer_quietly
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value, reachable

CONDITIONALS = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})


def drop_dead_branches(graph: Graph) -> None:
    """Keeps only the taken side of each Switch, If and Case whose predicate can be computed now.

    A predicate may depend on constants and static shapes. A Merge, If or Case keeps its name.

    Raises:
      GraphError: if a graph output lies in a branch that is never taken.
    """
    for _ in range(MAX_NESTING + 1):
        ops = {node.op for node in graph}
        changed = bool(ops & signatures.SWITCHES) and _SwitchPass(graph).run()
        changed |= bool(ops & CONDITIONALS) and _inline_taken_branches(graph)
        if not changed:
            drop_unused_functions(graph)
            return
        if len(graph) > MAX_INLINED_NODES:
            break
    raise GraphError(
        f"The branches are nested more than {MAX_NESTING} deep or hold more than "
        f"{MAX_INLINED_NODES:,} nodes, which are the limits. Write recursion as a loop."
    )


def _static_values(graph: Graph) -> StaticValues:
    return StaticValues(infer_shapes=functools.partial(infer_quietly, graph))


def _inline_taken_branches(graph: Graph) -> bool:
    static, inliner = _static_values(graph), Inliner(graph)
    waiting = reachable(
        (node for node in graph if node.op in edits.ROUTING or node.control_inputs),
        lambda node: node.consumers,
    )
    unused = []
    for node in graph.sorted_nodes():
        if node.op in CONDITIONALS and (selector := static(node.inputs[0])) is not None:
            unused += node.producers
            if node.inputs[0].node in waiting:
                node.add_control_inputs([edits.anchor(graph, node.inputs[0])])
            body = inliner.functions.body(_taken_function(node, selector))
            inliner.inline(inliner.replace(node, body, node.inputs[1:], node.attr("Tout")))
    graph.discard(unused)
    return bool(unused)


def _taken_function(node: Node, selector: np.ndarray) -> str:
    if node.op.endswith("Case"):
        branches, index = node.attr("branches"), selector.item()
        return branches[index if 0 <= index < len(branches) else -1]
    is_true = selector.size > 0 if selector.ndim else bool(selector.item())
    return node.attr("then_branch" if is_true else "else_branch")


class _SwitchPass:
    """Follows deadness as TensorFlow's executor does, in one pass."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.static = _static_values(graph)
        self.dead: dict[Node, None] = {}
        self.dead_values: set[Value] = set()
        self.waiting: set[Node] = set()  # After a Switch or a control edge that stays.
        self.inert: set[Node] = set()  # Constants, which nothing needs to wait for.
        self.taken: dict[Node, int] = {}
        self.unused: list[Node] = []

    def run(self) -> bool:
        graph = self.graph
        for node in graph.sorted_nodes():
            self._visit(node)
        for value in graph.outputs:
            if self._is_dead(value):
                raise GraphError(
                    f"The output {value.name!r} lies in a branch that is never taken. Choose "
                    "another output, or bind the predicate to the other value."
                )
        self.unused += [producer for node in self.dead for producer in node.producers]
        graph.remove(self.dead)
        edits.bypass(graph, self.taken)
        graph.discard(self.unused)
        return bool(self.taken)

    def _is_dead(self, value: Value) -> bool:
        return value.node in self.dead or value in self.dead_values

    def _visit(self, node: Node) -> None:
        if node.op in signatures.MERGES:
            self._merge(node)
        elif node.op != "ControlTrigger" and (
            any(map(self._is_dead, node.inputs)) or any(n in self.dead for n in node.control_inputs)
        ):
            self.dead[node] = None
        elif node.op in signatures.SWITCHES:
            self._switch(node)
        if node in self.dead:
            return
        if self.taken and (pivots := [n for n in node.control_inputs if n in self.inert]):
            node.set_control_inputs(n for n in node.control_inputs if n not in self.inert)
            self.unused += pivots
        producers = node.producers
        waits = node.op in signatures.SWITCHES or node.control_inputs
        if waits or any(n in self.waiting for n in producers):
            self.waiting.add(node)
        if node.op in ("Const", "Identity") and all(n in self.inert for n in producers):
            self.inert.add(node)

    def _switch(self, node: Node) -> None:
        data, predicate = node.inputs
        port = self.static.integer(predicate)
        if port is None:
            return
        if node.op == "_SwitchN" and not 0 <= port < node.attr("num_outs"):
            port = node.attr("num_outs") - 1
        self.taken[node] = port
        # Port 0 is about to carry the data, so its dead readers move to a port of their own.
        live_uses = list(node.output(port).uses)
        for value in node.used_outputs:
            if value.index != port:
                self.dead_values.add(spare := node.output(value.index or port))
                if not value.index:
                    value.replace_uses(spare)
        for reader, slot in live_uses:
            reader.set_input(slot, node.output())
        if predicate.node in self.waiting:
            node.add_control_inputs([edits.anchor(self.graph, predicate)])
        self.unused.append(predicate.node)
        if data is predicate:  # A pivot, on which a branch's constants hang.
            node.become_constant(np.array(bool(port)))
        else:
            _become_identity(node, data)

    def _merge(self, node: Node) -> None:
        live = [(slot, value) for slot, value in enumerate(node.inputs) if not self._is_dead(value)]
        if len(live) == len(node.inputs):
            return
        if all(value.node.op.endswith("NextIteration") for _, value in live):
            self.dead[node] = None
            return
        graph = self.graph
        node.set_control_inputs(n for n in node.control_inputs if n not in self.dead)
        if uses := list(node.output(1).uses):
            slots = np.array([slot for slot, _ in live], np.int32)
            name = f"{node.name}/value_index"
            index = graph.add_constant(name, slots if len(live) > 1 else slots[0])
            index.node.set_control_inputs([node])
            if len(live) > 1:
                types = {"Tparams": tf.int32, "Tindices": tf.int32}
                index = graph.add("Gather", name, [index, node.output(1)], **types).output()
            node.output(1).replace_uses(index, uses)
        if len(live) == 1:
            _become_identity(node, live[0][1])
        else:
            node.set_inputs(value for _, value in live)
            node.set_attr("N", len(live))


def _become_identity(node: Node, value: Value) -> None:
    node.become(
        "RefIdentity" if node.op.startswith("Ref") else "Identity", [value], T=node.attr("T")
    )
