"""Rewrites that turn calls, branches and loops into straight-line graphs."""

from graph_transforms.control_flow.calls import inline_calls

__all__ = ["inline_calls"]
