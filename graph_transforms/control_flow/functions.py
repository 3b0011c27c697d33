"""Library functions as small graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from graph_transforms import attributes, signatures
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value

PARTITIONED_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})


@dataclasses.dataclass(frozen=True)
class Body:
    """A function. Its parameters are Placeholders and its results are the graph's outputs."""

    graph: Graph
    parameters: list[Node]
    effects: list[Node]  # What must run although no result needs it.

    def nodes(self) -> list[Node]:
        """Returns everything but the parameters, in execution order."""
        parameters = set(self.parameters)
        return [node for node in self.graph.sorted_nodes() if node not in parameters]


class Functions:
    """An index of a graph's library that parses each function once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.protos = {proto.signature.name: proto for proto in graph.library.function}
        self._bodies: dict[str, Body] = {}

    def is_call(self, op: str) -> bool:
        is_inlined = op in self.protos and not signatures.is_opaque(self.protos[op])
        return is_inlined or op in PARTITIONED_CALLS

    def proto(self, name: str) -> Any:
        if name not in self.protos:
            raise GraphError(
                f"The graph calls the function {name!r}, which its library lacks. Export the "
                "graph again with its library."
            )
        return self.protos[name]

    def body(self, name: str, attrs: Mapping[str, Any] | None = None) -> Body:
        """Returns a function, shared with other callers. `attrs` fills in a generic one."""
        if self.proto(name).signature.attr:
            return self.parse(name, attrs)
        if name not in self._bodies:
            self._bodies[name] = self.parse(name)
        return self._bodies[name]

    def parse(self, name: str, attrs: Mapping[str, Any] | None = None) -> Body:
        """Returns a function as a body that the caller may edit."""
        proto = self.proto(name)
        given = {a.name: a.default_value for a in proto.signature.attr} | dict(attrs or {})
        graph = Graph()
        graph.library, graph.versions = self._graph.library, self._graph.versions
        nodes = {inner.name: Node(inner.name, inner.op, inner) for inner in proto.node_def}
        graph.nodes.update(nodes)
        parameters = {
            arg.name: graph.add("Placeholder", arg.name, dtype=argument_type(arg, given))
            for arg in proto.signature.input_arg
        }
        if proto.signature.attr:
            for inner in proto.node_def:
                for key, attr in inner.attr.items():
                    if attr.placeholder:
                        nodes[inner.name].set_attr(key, given[attr.placeholder])

        def value(text: str) -> Value:
            head, *port = text.split(":")
            if len(port) < 2:
                return parameters[head].output()
            return nodes[head].output(self._first_port(nodes[head], port[0]) + int(port[1]))

        named = parameters | nodes
        try:
            for inner in proto.node_def:
                node = nodes[inner.name]
                node.set_inputs(value(text) for text in inner.input if text[:1] != "^")
                node.set_control_inputs(named[text[1:]] for text in inner.input if text[:1] == "^")
            graph.set_outputs(value(proto.ret[arg.name]) for arg in proto.signature.output_arg)
            effects = [nodes[target] for target in sorted(proto.control_ret.values())]
        except KeyError as error:
            raise GraphError(f"The function {name!r} reads {error}, which it lacks.") from None
        # TensorFlow runs a function's stateful ops even if it does not list them.
        effects += [node for node in nodes.values() if self._is_loose_effect(node)]
        return Body(graph, list(parameters.values()), list(dict.fromkeys(effects)))

    def _definition(self, op: str) -> Any:
        return self.protos[op].signature if op in self.protos else attributes.op_def(op)

    def _is_loose_effect(self, node: Node) -> bool:
        if node.control_users or node.used_outputs or node.op == "ReadVariableOp":
            return False
        definition = self._definition(node.op)
        return definition is not None and definition.is_stateful

    def _first_port(self, node: Node, output_name: str) -> int:
        definition = self._definition(node.op)
        if definition is None:
            raise GraphError(
                f"The function node {node.name!r} has the unknown op {node.op!r}. Load the library "
                "that defines it first."
            )
        port = 0
        for arg in definition.output_arg:
            if arg.name == output_name:
                return port
            if arg.type_list_attr:
                port += len(node.attr(arg.type_list_attr))
            else:
                port += node.attr(arg.number_attr) if arg.number_attr else 1
        raise GraphError(f"Node {node.name!r} ({node.op}) has no output {output_name!r}.")


def argument_type(arg: Any, attrs: Mapping[str, Any]) -> tf.DType:
    """Returns the type of a function's parameter or result."""
    if arg.number_attr or arg.type_list_attr:
        raise GraphError(f"The function argument {arg.name!r} is a list, which cannot be inlined.")
    return tf.as_dtype(attrs[arg.type_attr].type if arg.type_attr else arg.type)


def drop_unused_functions(graph: Graph) -> None:
    """Removes the library functions that no node leads to."""
    old = graph.library
    if not old.function:
        return
    gradients = {entry.function_name: entry.gradient_func for entry in old.gradient}
    # Only its attributes tell which functions an unregistered op calls.
    wanted = [
        function.name
        for node in graph
        if attributes.op_def(node.op) is None
        for attr in map(node.raw_attr, node.attr_names)
        if attr is not None
        for function in (attr.func, *attr.list.func)
    ]
    used: set[str] = set()
    callers = list(graph)
    while callers := callers + [Node(name, name) for name in wanted]:
        found = {f.signature.name for f in signatures.called_functions(callers, old)} - used
        used |= found
        callers, wanted = [], [gradients[name] for name in found if name in gradients]
    if len(used) == len(old.function):
        return
    # A new library, since inlined nodes still borrow their attributes from the old one.
    graph.library = type(old)()
    graph.library.function.extend(f for f in old.function if f.signature.name in used)
    graph.library.gradient.extend(g for g in old.gradient if g.function_name in used)
    graph.library.registered_gradients.extend(
        g for g in old.registered_gradients if g.gradient_func in used
    )
