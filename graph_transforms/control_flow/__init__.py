"""Rewrites that turn calls, branches and loops into straight-line graphs."""

from graph_transforms.control_flow.binding import bind
from graph_transforms.control_flow.branches import drop_dead_branches
from graph_transforms.control_flow.calls import inline_calls
from graph_transforms.control_flow.unrolling import unroll_loops

__all__ = ["bind", "drop_dead_branches", "inline_calls", "unroll_loops"]
