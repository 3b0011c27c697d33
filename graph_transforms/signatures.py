"""What op definitions and the function library say about a node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from graph_transforms import attributes
from graph_transforms.attributes import AttrValue
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, reachable

SWITCHES = frozenset({"Switch", "RefSwitch", "_SwitchN"})
MERGES = frozenset({"Merge", "RefMerge"})
LOOP_OPS = frozenset(
    {"Enter", "Exit", "NextIteration", "RefEnter", "RefExit", "RefNextIteration", "LoopCond"}
)
CONTROL_FLOW = SWITCHES | MERGES | LOOP_OPS | {"ControlTrigger"}
# The attribute in which an opaque function declares the shapes of its results.
RESULT_SHAPES = "_result_shapes"


def is_opaque(function: Any) -> bool:
    """Says whether a FunctionDef stands for one op of another runtime, and so is never inlined."""
    return RESULT_SHAPES in function.attr


def definition(node: Node, library: Any = None) -> Any:
    """Returns the OpDef of a node's op, which may be a function in `library`."""
    found = attributes.op_def(node.op)
    if found is None and library is not None:
        found = next((f.signature for f in library.function if f.signature.name == node.op), None)
    if found is None:
        raise GraphError(
            f"Node {node.name!r} has the op {node.op!r}, which this TensorFlow does not know. "
            "Load the op's library with tf.load_op_library, or cut the graph to leave it out."
        )
    return found


def _types(node: Node, args: Iterable[Any]) -> list[tf.DType]:
    types: list[tf.DType] = []
    for arg in args:
        if arg.type_list_attr:
            types += node.attr(arg.type_list_attr)
        else:
            dtype = node.attr(arg.type_attr) if arg.type_attr else tf.as_dtype(arg.type)
            types += [dtype] * (node.attr(arg.number_attr) if arg.number_attr else 1)
    return [dtype.base_dtype for dtype in types]


def input_types(node: Node, library: Any = None) -> list[tf.DType]:
    """Returns the type that a node expects in each input slot."""
    return _types(node, definition(node, library).input_arg)


def output_types(node: Node, library: Any = None) -> list[tf.DType]:
    """Returns the type of each of a node's outputs."""
    return _types(node, definition(node, library).output_arg)


def is_pure(node: Node) -> bool:
    """Says whether a node only computes: no state, no control flow, and no function to call."""
    if node.op in CONTROL_FLOW or not attributes.is_stateless(node.op):
        return False
    return not attributes.function_attrs(node.op)


def has_loops(graph: Graph) -> bool:
    return any(node.op in LOOP_OPS for node in graph.nodes.values())


def marks_branch(node: Node) -> bool:
    """Says whether waiting for a node is what keeps another in its Switch-style branch or loop."""
    source = node.inputs[0].node if node.op == "Identity" and node.inputs else node
    return source.op in CONTROL_FLOW


def guarded_nodes(graph: Graph) -> dict[Node, None]:
    """Returns the nodes that Switch-style control flow leads to: each may run never, or often."""
    starts = [node for node in graph if node.op in CONTROL_FLOW]
    return reachable(starts, lambda node: [*node.consumers, *node.control_users])


def _named_functions(op: str, attrs: Iterable[AttrValue | None]) -> Iterator[str]:
    yield op
    for attr in attrs:
        if attr is not None:
            yield from (func.name for func in (attr.func, *attr.list.func))


def called_functions(nodes: Iterable[Node], library: Any) -> list[Any]:
    """Returns the FunctionDefs that the nodes call, directly or not."""
    waiting = {function.signature.name: function for function in library.function}
    names = [
        name
        for node in (nodes if waiting else ())
        for name in _named_functions(
            node.op, map(node.raw_attr, attributes.function_attrs(node.op))
        )
    ]
    called = []
    while names:
        if (function := waiting.pop(names.pop(), None)) is not None:
            called.append(function)
            for inner in function.node_def:
                names += _named_functions(inner.op, inner.attr.values())
    return called
