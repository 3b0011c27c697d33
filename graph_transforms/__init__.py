"""Transforms for TensorFlow graphs, and a library for writing more.

Names are imported on first use, so that importing the package does not import TensorFlow.
"""

from graph_transforms import lazy as _lazy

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
__all__, __getattr__, __dir__ = _lazy.exports(__name__, _EXPORTS)
