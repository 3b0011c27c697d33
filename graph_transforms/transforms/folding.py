"""Transforms that compute ahead of time, or once instead of twice."""

from __future__ import annotations

from collections.abc import Sequence

from graph_transforms import constants, duplicates
from graph_transforms.graph import Graph
from graph_transforms.registry import Context, register
from graph_transforms.transforms import structure


@register(hides_inputs=True)
def fold_constants(
    graph: Graph,
    context: Context,
    clear_output_shapes: bool = True,
    exclude_op: Sequence[str] = (),
    exclude_node: Sequence[str] = (),
    max_constant_size_in_bytes: int | None = None,
) -> None:
    """Replaces what can be computed now by constants, and drops what no output needs."""
    if clear_output_shapes:
        structure.clear_recorded_shapes(graph)
    if context.outputs:
        graph.prune()
    ops, names = set(exclude_op), set(exclude_node)
    constants.fold_constants(
        graph, max_constant_size_in_bytes, lambda node: node.op in ops or node.name in names
    )
    if context.outputs:
        graph.prune()


@register(hides_inputs=True)
def merge_duplicate_nodes(graph: Graph, context: Context) -> None:
    """Merges stateless nodes that have the same op, inputs and attributes."""
    fed = {graph.value(name).node for name in context.inputs}
    leaves = set() if context.outputs else {node for node in graph if not node.is_used}
    duplicates.merge_duplicates(graph, keep=lambda node: node in fed or node in leaves)
