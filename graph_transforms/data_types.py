"""Element types, from op definitions alone."""

from __future__ import annotations

import tensorflow as tf

from graph_transforms import attributes, signatures
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node

_MAX_LISTED = 20


def _fill_type_attrs(node: Node, types: dict[Node, list[tf.DType]]) -> None:
    """Sets the required attributes that the inputs determine, as TensorFlow's builders do."""
    args = getattr(attributes.op_def(node.op), "input_arg", ())
    defaults = attributes.default_attrs(node.op)
    lists = [arg for arg in args if arg.number_attr or arg.type_list_attr]
    slot = 0
    for arg in args:
        is_list = arg in lists
        if is_list and len(lists) > 1:
            return
        count = len(node.inputs) - len(args) + 1 if is_list else 1
        values = node.inputs[slot : slot + count]
        found = [t for v in values for t in types.get(v.node, ())[v.index : v.index + 1]]
        slot += count
        if not found or len(found) < count:
            continue
        implied = {arg.type_attr: found[0], arg.number_attr: count, arg.type_list_attr: found}
        for name, value in implied.items():
            if name and name not in defaults and not node.has_attr(name):
                node.set_attr(name, value)


def _conflicts(graph: Graph, node: Node, types: dict[Node, list[tf.DType]]) -> list[str]:
    who = f"{node.name!r} ({node.op})"
    expected = signatures.input_types(node, graph.library)
    if len(expected) != len(node.inputs):
        return [f"{who} takes {len(expected)} inputs but has {len(node.inputs)}"]
    found = []
    for value, wanted in zip(node.inputs, expected):
        given = types.get(value.node)
        if given is not None and value.index >= len(given):
            found.append(f"{who} reads {value.name}, but that node has {len(given)} outputs")
        elif given is not None and given[value.index] != wanted:
            actual = given[value.index].name
            found.append(f"{who} needs {wanted.name}, but {value.name} is {actual}")
    return found


def propagate_data_types(graph: Graph) -> dict[Node, list[tf.DType]]:
    """Returns the output types of each node of a known op, and sets `Value.dtype`.

    A required type attribute that a node lacks is taken from its input.

    Raises:
      GraphError: listing the edges whose two ends disagree.
    """
    functions = {function.signature.name for function in graph.library.function}
    types: dict[Node, list[tf.DType]] = {}
    for node in graph.sorted_nodes():
        if attributes.op_def(node.op) is not None or node.op in functions:
            _fill_type_attrs(node, types)
            types[node] = signatures.output_types(node, graph.library)
    conflicts = [text for node in types for text in _conflicts(graph, node, types)]
    if conflicts:
        listed = "".join(f"\n  {text}" for text in conflicts[:_MAX_LISTED])
        raise GraphError(
            f"The graph has {len(conflicts)} type conflicts; add a Cast or mend the node:{listed}"
        )
    for node, dtypes in types.items():
        has_shapes = node.specs or node.op == "Const"
        node.specs = [
            (t, node.output_shape(i) if has_shapes else None) for i, t in enumerate(dtypes)
        ]
    return types
