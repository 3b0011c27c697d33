"""Transforms for TensorFlow graphs, and a library for writing more.

Names are imported on first use, so that importing the package does not import TensorFlow.
"""

import importlib
from typing import Any

_EXPORTS = {
    "data_types": ("propagate_data_types",),
    "errors": ("GraphError",),
    "files": ("read_graph", "write_graph"),
    "inspection.drawing": ("to_dot",),
    "graph": ("Graph", "Node", "Value", "parse_input"),
    "graph_defs": (
        "canonical_input",
        "consumers_by_name",
        "copy_attr",
        "filter_nodes",
        "find_invalid_inputs",
        "find_matches",
        "get_attr",
        "hash_node",
        "node_types",
        "nodes_by_name",
        "remove_attributes",
        "rename_inputs",
        "replace_matches",
        "set_attr",
        "sort_by_execution_order",
        "validate",
    ),
    "patterns": ("Match", "OneOf", "Pattern", "constant"),
    "pipeline": ("TransformGraph",),
    "recipes": ("parse_shape",),
    "registry": ("Context", "register"),
    "rewriting": ("Report", "Rule", "drop_dead_nodes", "rewrite", "rule"),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
