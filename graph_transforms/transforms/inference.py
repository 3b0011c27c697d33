"""The transform that runs the others in the right order."""

from __future__ import annotations

from graph_transforms import constants, control_flow, duplicates, shapes
from graph_transforms.graph import Graph
from graph_transforms.registry import Context, register
from graph_transforms.transforms import affine_folds, convolutions, structure, trivial


def _cut_at_inputs(graph: Graph, context: Context) -> None:
    values = {name: graph.value(name) for name in context.inputs}
    values = {name: v for name, v in values.items() if v.node.op != "Placeholder"}
    if values:
        shapes.infer_where_possible(graph, [value.node for value in values.values()])
    specs = {name: (structure.type_of(graph, v), v.shape) for name, v in values.items()}
    structure.cut_at(graph, specs, context)


def _take_defaults(graph: Graph) -> None:
    """Makes each optional input that is not declared, such as a training flag, its default."""
    for node in graph:
        if node.op == "PlaceholderWithDefault":
            node.become("Identity", node.inputs, T=node.attr("dtype"))


@register
def optimize_for_inference(graph: Graph, context: Context) -> None:
    """Cuts, inlines, drops dead branches, folds and tidies, until nothing more changes."""
    structure.require_outputs(context)
    structure.clear_recorded_shapes(graph)
    _cut_at_inputs(graph, context)
    control_flow.inline_calls(graph)
    if context.inputs:
        _take_defaults(graph)
    rules = [*trivial.RULES, convolutions.dilation_rule(), *affine_folds.preceding_rules()]
    while True:
        count = len(graph)
        control_flow.drop_dead_branches(graph)
        structure.drop_idle_control_edges(graph)
        graph.prune()
        constants.fold_constants(graph)
        shapes.infer_where_possible(graph)
        # A scale between two linear ops goes to the first, where it always folds with its shift.
        rewrites = context.rewrite(graph, rules)
        rewrites += context.rewrite(graph, [affine_folds.fold_into_following])
        duplicates.merge_duplicates(graph)
        graph.prune()
        if not rewrites and len(graph) == count:
            break
    structure.sort_by_execution_order(graph, context)
