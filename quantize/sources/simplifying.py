"""The passes that take any cut graph to a flat and stateless one."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from graph_transforms import control_flow
from graph_transforms.constants import fold_constants
from graph_transforms.control_flow import lists
from graph_transforms.duplicates import merge_duplicates
from graph_transforms.graph import Graph, Node, reachable
from graph_transforms.shapes import infer
from quantize.errors import ModelError
from quantize.sources import (
    batch_norm,
    closures,
    dead_code,
    expansions,
    grouped_attention,
    run_time_indices,
    safety,
    stacked_caches,
    stateless,
    states,
    weights,
)
from quantize.sources.source import Draft, Source, is_entry

_LOOPS = closures.LOOPS | {"LoopCond"}
_CONTROL_FLOW = closures.CALLERS | {"Switch", "RefSwitch"}


def simplify(draft: Draft, source: Source, *, may_be_frozen: bool) -> None:
    """With `may_be_frozen`, a graph that reads no variable has its weights made variables."""
    graph = draft.graph
    dead_code.drop_observers(graph)
    dead_code.settle_fake_quant_ranges(graph)
    graph.prune()
    safety.check_ops(graph, stateful=False)
    stateless.expose_constant_variables(draft)
    if flatten(graph):
        stateless.expose_constant_variables(draft)
    stateless.expose_assigned_variables(draft)
    dead_code.drop_control_edges(graph)
    _drop_cut_off_extras(draft)
    safety.check_ops(graph, stateful=True)
    dead_code.drop_identities(graph)
    weights.freeze_ranges(draft)
    if source.is_traced:
        batch_norm.expand_fused_norms(graph)
    _pin_squeezes(graph)
    read = (graph.nodes.get(name) for name in draft.variables if name not in draft.written)
    is_frozen = may_be_frozen and not any(node and node.op == "Placeholder" for node in read)
    results = weights.layer_results(graph) if is_frozen else ()
    fold(graph)
    if any(map(lists.is_source, graph)):  # Folding may have shown their lengths, as of frames.
        control_flow.unroll_loops(graph)
        fold(graph)
    dead_code.drop_identities(graph)
    if is_frozen:
        weights.promote_weights(draft, results)
    merge_duplicates(graph)
    inputs = [graph.nodes[end.tensor] for end in draft.inputs if end.tensor in graph.nodes]
    states_read = [graph.nodes[name] for name in draft.written if name in graph.nodes]
    expansions.expand(graph, [*inputs, *states_read], _tidy)
    if run_time_indices.make_exact(graph, inputs):
        _tidy(graph)
    stacked_caches.shorten_copies(graph)
    grouped_attention.skip_repeats(graph)
    closures.name_functions_by_content(graph)


def _tidy(graph: Graph) -> None:
    fold(graph)
    dead_code.drop_identities(graph)
    merge_duplicates(graph)


def has_control_flow(graph: Graph) -> bool:
    return any(node.op in _CONTROL_FLOW for node in graph)


def flatten(graph: Graph) -> bool:
    """Resolves the branches and loops that do not depend on the data. Says if there were any."""
    if not has_control_flow(graph):
        return False
    control_flow.drop_dead_branches(graph)
    control_flow.unroll_loops(graph)
    control_flow.drop_dead_branches(graph)
    dead_code.shorten_names(graph)
    dead_code.drop_observers(graph)
    graph.prune()
    return True


def fold(graph: Graph, keep: Callable[[Node], bool] = lambda node: False) -> None:
    fold_constants(graph, exclude=lambda node: weights.is_fake_quant(node) or keep(node))
    dead_code.drop_control_edges(graph)


def _pin_squeezes(graph: Graph) -> None:
    """Names the axes of a bare Squeeze, which would also take the batch axis of one sample."""
    bare = [node for node in graph if node.op == "Squeeze" and not node.attr("squeeze_dims")]
    while bare:
        infer(graph, bare)
        shapes = {node: shape for node in bare if (shape := node.inputs[0].shape) is not None}
        for node, shape in shapes.items():
            if None in shape and 1 in shape:
                node.set_attr("squeeze_dims", [axis for axis, n in enumerate(shape) if n == 1])
            elif None in shape:
                node.become("Identity", node.inputs, T=node.attr("T"))
        bare = [node for node in bare if shapes and node not in shapes]


def count_loops(graph: Graph) -> int:
    return sum(node.op in _LOOPS for node in graph)


def _drop_cut_off_extras(draft: Draft) -> None:
    """Drops the losses and assignments of the part that was cut off, and refuses unfed nodes."""
    graph = draft.graph
    fed = {*draft.variables, *(end.tensor for end in draft.inputs)}
    unfed = [node for node in graph if is_entry(node) and node.name not in fed]
    starved = reachable(unfed, lambda node: node.consumers)
    count = len(draft.output_names)
    outputs, extras = graph.outputs[:count], graph.outputs[count:]
    needed = reachable((value.node for value in outputs), lambda node: node.producers)
    if names := [node.name for node in unfed if node in needed]:
        if graph.nodes[names[0]].attr("dtype", None) == tf.resource:
            raise ModelError(f"Node {names[0]!r} {safety.refusal('LookupTable')}")
        raise ModelError(
            f"The outputs also depend on {', '.join(map(repr, names))}. Give a setting its value "
            f"for inference in `feeds`, as in feeds={{{names[0]!r}: ...}}. Name data in `inputs`."
        )
    losses = [value for value in extras[: draft.loss_count] if value.node not in starved]
    writes = {
        name: value
        for name, value in zip(draft.written, extras[draft.loss_count :])
        if value.node not in starved
    }
    draft.loss_count, draft.written = len(losses), list(writes)
    graph.set_outputs([*outputs, *losses, *writes.values()])
    graph.prune()


def drop_unread_states(draft: Draft) -> None:
    """Drops assignments that no later call would notice, such as those of counters.

    The states that remain get their names.
    """
    graph = draft.graph
    count = len(draft.output_names)
    writes = dict(zip(draft.written, graph.outputs[count:]))

    def feeders(node: Node) -> list[Node]:
        return [writes[node.name].node] if node.name in writes else node.producers

    needed = reachable((value.node for value in graph.outputs[:count]), feeders)
    draft.written = [name for name in writes if graph.nodes.get(name) in needed]
    graph.set_outputs([*graph.outputs[:count], *(writes[name] for name in draft.written)])
    graph.prune()
    states.name_states(draft)
