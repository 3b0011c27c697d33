"""Unrolling of loops with a fixed number of steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import tensorflow as tf

from graph_transforms import attributes, duplicates, signatures
from graph_transforms.control_flow import edits, lists, sizes
from graph_transforms.control_flow.branches import CONDITIONALS, drop_dead_branches
from graph_transforms.control_flow.calls import MAX_NESTING
from graph_transforms.control_flow.functions import Body, drop_unused_functions
from graph_transforms.control_flow.loops import WHILES, Loop, count_steps, find_loops
from graph_transforms.control_flow.static_values import StaticValues, infer_quietly
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value, reachable

MAX_STEPS = 4096
MAX_UNROLLED_NODES = 1_000_000

_LOOP_STARTS = WHILES | edits.ENTERS
_VARIABLE_WRITES = ("Assign", "ResourceApply", "ResourceScatter", "ResourceStridedSliceAssign")
_MAX_COUNTER_ELEMENTS = 64


def unroll_loops(graph: Graph, limit: int = MAX_STEPS) -> None:
    """Writes out each loop whose number of steps follows from constants and static shapes.

    Step 3 of a node is named "<loop>/step_3/<node>", and what is the same in every step stands
    once. Tensor lists and arrays become an Unpack and a Pack. Other loops stay as they are.

    Raises:
      GraphError: for a loop of more than `limit` steps, or past `MAX_UNROLLED_NODES`.
    """
    unroller = _Unroller(graph, limit)
    # A later round finds inner loops, and those whose length an earlier loop hid.
    while any(node.op in _LOOP_STARTS or lists.is_source(node) for node in graph):
        if not unroller.run_round():
            break
    drop_unused_functions(graph)


@dataclasses.dataclass(frozen=True)
class _Template:
    """How to copy one node of a loop's body."""

    node: Node
    name: str
    key: Hashable | None  # Copies with equal keys and edges are one. None if they must not be.
    is_counter: bool  # Its result may be worth computing now.
    is_ordered: bool  # It changes state, or reads state that the loop changes.
    is_read: bool
    is_routed: bool  # It is in, or after, a Switch or frame inside the body.


class _Unroller:
    def __init__(self, graph: Graph, limit: int) -> None:
        self.graph = graph
        self.limit = limit
        self.budget = MAX_UNROLLED_NODES
        self.bodies: dict[str, Body] = {}
        self.shared: dict[Hashable, Node] = {}
        self.revealed: set[Node] = set()
        self.static = StaticValues()
        self.added: list[Node] = []
        self.has_writes = any(node.op.startswith(_VARIABLE_WRITES) for node in graph)

    def run_round(self) -> bool:
        """Unrolls the outermost loops, and says whether anything changed."""
        graph = self.graph
        infer_quietly(graph)
        self.static, self.added = StaticValues(), []
        self.shared = {key: node for key, node in self.shared.items() if node in graph}
        guarded = edits.guarded_nodes(graph)
        unused: list[Node] = []
        changed = False
        for loop in find_loops(graph, self.bodies):
            count = count_steps(loop, self.static, self.limit)
            if count is not None:
                self._charge(loop, count)
                unused += [item.initial.node for item in loop.carried]
                inputs = [item.initial for item in loop.carried if item.initial.node in guarded]
                gate = [edits.anchor(graph, value) for value in inputs]
                gate += [node for node in loop.waits_for if node in guarded]
                self._unroll(loop, count, edits.joined(graph, f"{loop.name}/entered", gate))
                changed = True
        if any(node.op in CONDITIONALS or node.op in signatures.SWITCHES for node in self.added):
            drop_dead_branches(graph)
        edits.sweep(graph, [*unused, *self.added])
        return lists.resolve_lists(graph) or changed or self._reveal_lengths()

    def _reveal_lengths(self) -> bool:
        starts = [node for node in self.graph if node.op in _LOOP_STARTS]
        before = reachable(starts, lambda node: node.producers)
        changed = sizes.reveal_sizes(self.graph, (n for n in before if n not in self.revealed))
        self.revealed.update(changed)
        return bool(changed)

    def _charge(self, loop: Loop, count: int) -> None:
        self.budget -= count * max(len(loop.steps), 1)
        if self.budget < 0 or loop.name.count("/step_") > MAX_NESTING:
            raise GraphError(
                f"Unrolling the loop {loop.name!r} would pass the limit of "
                f"{MAX_UNROLLED_NODES:,} nodes or {MAX_NESTING} nested loops. Make it shorter."
            )

    def _unroll(self, loop: Loop, count: int, gate: list[Node]) -> None:
        graph = self.graph
        templates = self._templates(loop)
        values = [item.initial for item in loop.carried]
        waits = [*gate, *loop.waits_for]
        if any(t.is_ordered or (t.is_read and self.has_writes) for t in templates):
            # A loop starts after its inputs, which may carry the order of side effects.
            waits += [edits.anchor(graph, value) for value in lists.producers_past_lists(values)]
        before = edits.joined(graph, f"{loop.name}/begin", waits)
        self.added += before
        last_effect, reads = before, []
        for step in range(count):
            copier = _Step(self, f"{loop.name}/step_{step}", gate, last_effect)
            values = copier.copy(loop, templates, values)
            last_effect = copier.last_effect
            reads += copier.reads
        has_effects = last_effect != before
        after = last_effect if has_effects else gate

        for node, positions in loop.exits.items():
            results = [values[position] for position in positions]
            dtypes = node.attr("T") if node.op in WHILES else [node.attr("T")]
            # What waited for the loop still waits for all that it waited for, and for its reads.
            for user in list(node.control_users):
                waits = [other for other in user.control_inputs if other is not node]
                user.set_control_inputs([*waits, *last_effect, *reads])
            edits.forward(graph, node, results, dtypes, after)
        graph.remove(node for node in loop.parts if node not in loop.exits)
        self.added += loop.exits

    def _templates(self, loop: Loop) -> list[_Template]:
        inner_ops = {node: self._ops(node) for node in loop.steps}
        routed = reachable(
            (node for node in loop.steps if node.op in edits.ROUTING),
            lambda node: [n for n in edits.successors(node) if n in inner_ops],
        )
        has_effects = any(edits.has_effect(op) for ops in inner_ops.values() for op in ops)
        templates = []
        for node, ops in inner_ops.items():
            is_read = not ops.isdisjoint(edits.VARIABLE_READS)
            is_ordered = has_effects and (is_read or any(map(edits.has_effect, ops)))
            is_pure = signatures.is_pure(node) and node not in routed
            is_shared = is_pure or (node.op in edits.VARIABLE_READS and not is_ordered)
            templates.append(
                _Template(
                    node,
                    node.name.removeprefix(f"{loop.name}/").removeprefix("while/"),
                    (node.op, duplicates.attribute_digest(node)) if is_shared else None,
                    is_pure and node.op != "Const" and _yields_integers(node),
                    is_ordered,
                    is_read and not is_ordered,
                    node in routed,
                )
            )
        return templates

    def _ops(self, node: Node) -> set[str]:
        """Returns the ops that do a node's work: its own, or those in the functions it calls."""
        if not attributes.function_attrs(node.op):
            return {node.op} - signatures.CONTROL_FLOW
        functions = signatures.called_functions([node], self.graph.library)
        ops = {inner.op for function in functions for inner in function.node_def}
        containers = WHILES | CONDITIONALS | {"StatefulPartitionedCall"}
        return ({node.op} | ops) - containers - {function.signature.name for function in functions}


def _yields_integers(node: Node) -> bool:
    dtypes = signatures.output_types(node)
    return len(dtypes) == 1 and dtypes[0] in (tf.int32, tf.int64, tf.bool)


class _Step:
    """Copies a loop's body once."""

    def __init__(
        self, unroller: _Unroller, prefix: str, gate: list[Node], last_effect: list[Node]
    ) -> None:
        self.unroller = unroller
        self.graph = unroller.graph
        self.prefix = prefix
        self.gate = gate  # What constants wait for, where the loop itself lies in a branch.
        self.last_effect = last_effect
        self.reads: list[Node] = []
        self.values: dict[Value, Value] = {}
        self.copies: dict[Node, Node] = {}
        self.routed: dict[Node, Node] = {}

    def copy(self, loop: Loop, templates: list[_Template], values: list[Value]) -> list[Value]:
        """Returns the carried values after the step."""
        for item, value in zip(loop.carried, values):
            self.values.update(dict.fromkeys(item.current, value))
        routed = [template for template in templates if template.is_routed]
        # These may form cycles, so all exist before any gets its inputs.
        for template in routed:
            self.routed[template.node] = self._add(template, ())
        for template in templates:
            if template.is_routed:
                self._place_routed(template)
            else:
                self._place(template)
        results = [
            self._outer(item.following) if item.following else value
            for item, value in zip(loop.carried, values)
        ]
        if any(template.is_ordered for template in routed):
            ends = [edits.anchor(self.graph, value) for value in results]
            self.last_effect = edits.joined(
                self.graph, f"{self.prefix}/end", [*self.last_effect, *ends]
            )
        return results

    def _outer(self, value: Value) -> Value:
        if value in self.values:
            return self.values[value]
        return (self.copies.get(value.node) or self.routed[value.node]).output(value.index)

    def _add(self, template: _Template, inputs: Sequence[Value]) -> Node:
        copy = self.graph.add_copy(template.node, f"{self.prefix}/{template.name}", inputs)
        copy.remove_attr("_class")
        self.unroller.added.append(copy)
        return copy

    def _place_routed(self, template: _Template) -> None:
        node, copy = template.node, self.routed[template.node]
        copy.set_inputs(map(self._outer, node.inputs))
        waits = [self.routed[other] for other in node.control_inputs if other in self.routed]
        if not any(producer in self.routed for producer in node.producers):
            waits += self.last_effect
        copy.set_control_inputs(waits)
        if node.op in edits.ENTERS:
            copy.set_attr("frame_name", f"{self.prefix}/{node.attr('frame_name')}")

    def _place(self, template: _Template) -> None:
        """Control edges are not copied: effects run in one chain, and nothing else needs any."""
        node, unroller = template.node, self.unroller
        inputs = [self._outer(value) for value in node.inputs]
        if node.op in ("Identity", "IdentityN"):
            self.values.update((node.output(index), value) for index, value in enumerate(inputs))
            return
        if node.op == "NoOp":
            return
        waits = [] if inputs else self.gate
        if template.is_ordered or template.is_read:
            waits = self.last_effect
        key = template.key and (template.key, *inputs, *waits)
        if key not in unroller.shared:
            copy = self._add(template, inputs)
            copy.set_control_inputs(waits)
            if template.is_counter:
                self._fold(copy)
            if template.is_ordered:
                self.last_effect = [copy]
            if key:
                unroller.shared[key] = copy
        self.copies[node] = unroller.shared[key] if key else copy
        if template.is_read:
            self.reads.append(self.copies[node])

    def _fold(self, node: Node) -> None:
        array = self.unroller.static(node.output())
        if array is not None and array.size <= _MAX_COUNTER_ELEMENTS:
            node.become_constant(array)
            node.set_control_inputs(self.gate)
