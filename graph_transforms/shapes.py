"""Static types and shapes, from TensorFlow's own shape functions."""

from __future__ import annotations

import math
from collections.abc import Iterable

from graph_transforms import attributes, importing
from graph_transforms.attributes import Shape
from graph_transforms.graph import Graph, Node, reachable

# Shape functions read only small constants, so larger ones need not be copied.
_MAX_READ_ELEMENTS = 1024


def element_count(shape: Shape | None) -> int | None:
    """Returns the number of elements, or None unless the shape is fully known."""
    if shape is None or None in shape:
        return None
    return math.prod(size or 0 for size in shape)


def infer(graph: Graph, nodes: Iterable[Node] | None = None) -> None:
    """Fills `Node.specs`: for all nodes, or for the given ones and those that they read.

    An unknown op or conflicting shapes raise a GraphError.
    """
    if nodes is None:
        wanted = list(graph.nodes.values())
    else:
        wanted = list(reachable(nodes, lambda node: [value.node for value in node.inputs]))
    weights = {}
    for node in wanted:
        if node.op == "Const":
            node.specs = ()
            shape = node.output_shape(0)
            if (element_count(shape) or 0) > _MAX_READ_ELEMENTS:
                node.specs = [(node.attr("dtype"), shape)]
                weights[node.output()] = (node.attr("dtype"), shape)
    rest = [node for node in wanted if node.op != "Const" or not node.specs]
    imported, _ = importing.import_nodes(graph, rest, weights)
    for node in rest:
        node.specs = [
            (tensor.dtype.base_dtype, attributes.shape_tuple(tensor.shape))
            for tensor in imported.get_operation_by_name(node.name).outputs
        ]


def infer_where_possible(graph: Graph, nodes: Iterable[Node] | None = None) -> None:
    """Is `infer`, but skips the nodes that an unregistered op leads to."""
    functions = {function.signature.name for function in graph.library.function}
    unknown = {op for op in {n.op for n in graph} - functions if attributes.op_def(op) is None}
    blocked = reachable([n for n in graph if n.op in unknown], lambda node: node.consumers)
    if blocked:
        nodes = [node for node in (graph if nodes is None else nodes) if node not in blocked]
    infer(graph, nodes)
