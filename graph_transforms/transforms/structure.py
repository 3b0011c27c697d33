"""Transforms that remove or reorder nodes and edges. They work on unregistered ops too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from graph_transforms import attributes, cutting, editing, rewriting, signatures
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Value, reachable
from graph_transforms.registry import Context, register


def require_outputs(context: Context) -> None:
    if not context.outputs:
        raise GraphError("No outputs are declared, so nothing would be left. Give --outputs.")


def clear_recorded_shapes(graph: Graph) -> None:
    for node in graph:
        node.remove_attr("_output_shapes")


def type_of(graph: Graph, value: Value) -> tf.DType:
    """Returns a tensor's type, or float32 where its op is not registered."""
    try:
        return signatures.output_types(value.node, graph.library)[value.index]
    except GraphError:
        return tf.float32


def cut_at(
    graph: Graph, inputs: Mapping[str, tuple[tf.DType, attributes.Shape | None]], context: Context
) -> None:
    """Makes placeholders of the inputs that are none yet, and drops what no output needs."""
    fresh = {
        name: spec for name, spec in inputs.items() if graph.value(name).node.op != "Placeholder"
    }
    if fresh:
        clear_recorded_shapes(graph)
        for name, value in zip(fresh, cutting.cut(graph, fresh)):
            context.note(f"feed {name} as {value.node.name}")
    graph.prune()


@register
def strip_unused_nodes(
    graph: Graph,
    context: Context,
    type: tf.DType | None = None,
    shape: tf.TensorShape | None = None,
    name: Sequence[str] = (),
    type_for_name: Sequence[tf.DType] = (),
    shape_for_name: Sequence[tf.TensorShape] = (),
) -> None:
    """Keeps only the nodes between the inputs, which become placeholders, and the outputs."""
    require_outputs(context)
    if not len(name) == len(type_for_name) == len(shape_for_name):
        raise GraphError("Each name needs one type_for_name and one shape_for_name.")
    named = (graph.value(cutting.follow(graph, text)) for text in name)
    specific = dict(zip(named, zip(type_for_name, shape_for_name)))
    inputs = {}
    for text in context.inputs:
        value = graph.value(text)
        dtype, sizes = specific.get(value, (type or type_of(graph, value), tf.TensorShape(shape)))
        inputs[text] = dtype, attributes.shape_tuple(sizes)
    cut_at(graph, inputs, context)


@register
def remove_unused_nodes(
    graph: Graph, context: Context, state: Sequence[str] = (), state_source: Sequence[str] = ()
) -> None:
    """Drops what reaches no output. Each `state_source` stays for as long as its `state` does."""
    require_outputs(context)
    if len(state) != len(state_source):
        raise GraphError("Each state needs one state_source.")
    states = {graph.value(a).node: graph.value(b) for a, b in zip(state, state_source)}
    declared = list(states)
    rewriting.drop_dead_nodes(
        graph, [n for n in context.declared(graph) if n not in states], states
    )
    for node in declared:
        if node not in states:
            context.note(f"dropped the state {node.name}: no output needs it")


@register
def remove_nodes(graph: Graph, context: Context, op: Sequence[str], max_inputs: int = 1) -> None:
    """Removes nodes of the given types, so that their readers read their first input."""
    declared = context.declared(graph)
    for node in graph:
        if node.op not in op or node in declared or not 1 <= len(node.inputs) <= max_inputs:
            continue
        if obstacle := editing.obstacle_to_bypass(graph, node):
            context.note(f"left {node.name}: {obstacle}")
        else:
            dropped = [value.node for value in node.inputs[1:] if value.node not in declared]
            editing.bypass(graph, node)
            graph.discard(source for source in dropped if source.op == "Const")


@register
def remove_control_dependencies(graph: Graph, context: Context) -> None:
    """Drops every control input, but for those that hold a node in its branch or loop."""
    guarded = signatures.guarded_nodes(graph)
    for node in graph:
        if node.control_inputs:
            is_adrift = not node.inputs
            kept = [
                control
                for control in node.control_inputs
                if control in guarded and (signatures.marks_branch(control) or is_adrift)
            ]
            node.set_control_inputs(kept)


def drop_idle_control_edges(graph: Graph) -> None:
    """Drops control edges from nodes that have no effect, and wait for nothing that has one."""
    active = [n for n in graph if n.op not in attributes.PLACEHOLDERS and not signatures.is_pure(n)]
    affected = reachable(active, lambda node: [*node.consumers, *node.control_users])
    for node in graph:
        if node.control_users and node not in affected:
            node.hand_over_control_users(())


@register
def sort_by_execution_order(graph: Graph, context: Context) -> None:
    """Puts each node after those that it reads or waits for."""
    graph.nodes = {node.name: node for node in graph.sorted_nodes()}
