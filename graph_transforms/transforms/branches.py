"""Transforms that resolve calls, branches and loops."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from graph_transforms import control_flow
from graph_transforms.control_flow import unrolling
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph
from graph_transforms.registry import Context, register


@register
def inline_partitionedcall(graph: Graph, context: Context) -> None:
    """Replaces each function call, at any depth, by the function's nodes."""
    control_flow.inline_calls(graph)


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        return text


@register
def bind_placeholder(
    graph: Graph, context: Context, name: Sequence[str], value: Sequence[str]
) -> None:
    """Makes each named tensor a constant, and drops the branches that then never run."""
    if len(name) != len(value):
        raise GraphError("Each name needs one value.")
    control_flow.bind(graph, dict(zip(name, map(_literal, value))))
    control_flow.drop_dead_branches(graph)


@register(hides_inputs=True)
def drop_dead_branches(graph: Graph, context: Context) -> None:
    """Keeps only the taken side of each Switch, If and Case whose predicate is constant."""
    control_flow.drop_dead_branches(graph)


@register(hides_inputs=True)
def unroll_loops(graph: Graph, context: Context, limit: int = unrolling.MAX_STEPS) -> None:
    """Writes out each loop whose number of steps is known, up to `limit` steps."""
    control_flow.unroll_loops(graph, limit)
