"""The graph view: a set of nodes that is loaded from a GraphDef, edited, and written back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from graph_transforms import attributes
from graph_transforms.errors import GraphError, suggestion
from graph_transforms.nodes import Node as Node
from graph_transforms.nodes import NodeDef as NodeDef
from graph_transforms.nodes import Use as Use
from graph_transforms.nodes import Value as Value

GraphDef: TypeAlias = tf.compat.v1.GraphDef

CONTROL = -1  # The port in the parsed name of a control input.


def parse_input(name: str) -> tuple[str, int]:
    """Splits "node", "node:1" or "^node" into the node's name and a port."""
    if name.startswith("^"):
        return name[1:], CONTROL
    node, colon, port = name.rpartition(":")
    return (node, int(port)) if colon and port.isdecimal() else (name, 0)


_T = TypeVar("_T")


class Graph:
    """A set of nodes. Its outputs are the inputs of `sink`, so they count as uses."""

    def __init__(self, graph_def: GraphDef | None = None, outputs: Iterable[str] = ()) -> None:
        self.nodes: dict[str, Node] = {}
        self.sink = Node("<outputs>", "<outputs>")
        self.library = GraphDef().library
        self.versions = GraphDef().versions
        # While this is a list, `add` records each new node in it.
        self.added: list[Node] | None = None
        self._name_counts: dict[str, int] = {}
        self._former_names: dict[str, Node] = {}
        if graph_def is not None:
            self.library.CopyFrom(graph_def.library)
            self.versions.CopyFrom(graph_def.versions)
            self._load(graph_def.node)
        self.set_outputs(self.value(name) for name in outputs)

    def _load(self, protos: Iterable[NodeDef]) -> None:
        loaded = [(Node(proto.name, proto.op, proto), proto) for proto in protos]
        for node, _ in loaded:
            if self.nodes.setdefault(node.name, node) is not node:
                raise GraphError(f"The graph has two nodes named {node.name!r}; rename one.")
        for node, proto in loaded:
            data, control = [], []
            for text in proto.input[:]:
                name, port = (text, 0) if text in self.nodes else parse_input(text)
                if name not in self.nodes:
                    raise GraphError(f"Node {node.name!r} reads {text!r}, which the graph lacks.")
                if port == CONTROL:
                    control.append(self.nodes[name])
                else:
                    data.append(self.nodes[name].output(port))
            node.set_inputs(data)
            if control:
                node.set_control_inputs(control)

    def __iter__(self) -> Iterator[Node]:
        """Iterates over a snapshot, so the loop may edit the graph."""
        return iter(list(self.nodes.values()))

    def __len__(self) -> int:
        return len(self.nodes)

    def __contains__(self, node: Node) -> bool:
        return self.nodes.get(node.name) is node

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            raise GraphError(f"The graph has no node {name!r}.{suggestion(name, self.nodes)}")
        return self.nodes[name]

    def value(self, name: str) -> Value:
        """Returns the value for a node or tensor name."""
        node, port = parse_input(name)
        return self.node(node).output(max(port, 0))

    @property
    def outputs(self) -> list[Value]:
        return self.sink.inputs

    def set_outputs(self, values: Iterable[Value]) -> None:
        self.sink.set_inputs(values)

    def unique_name(self, stem: str) -> str:
        name = stem
        while name in self.nodes:
            self._name_counts[stem] = self._name_counts.get(stem, 0) + 1
            name = f"{stem}_{self._name_counts[stem]}"
        return name

    def add(self, op: str, name: str, inputs: Iterable[Value] = (), /, **attrs: Any) -> Node:
        """Adds a node under `name`, or under a numbered form of it if that is taken."""
        node = Node(self.unique_name(name), op)
        self.nodes[node.name] = node
        if self.added is not None:
            self.added.append(node)
        node.set_inputs(inputs)
        for key, value in attrs.items():
            node.set_attr(key, value)
        return node

    def add_constant(self, name: str, array: Any) -> Value:
        array = np.asarray(array)
        return self.add("Const", name, dtype=attributes.dtype_of(array), value=array).output()

    def add_copy(self, original: Node, name: str, inputs: Iterable[Value]) -> Node:
        """Adds a node with the op, device and attributes of a node of any graph."""
        node = self.add(original.op, name, inputs)
        node.device, node._proto = original.device, original._proto
        node._changed_attrs = dict(original._changed_attrs)
        return node

    def rename(self, node: Node, name: str) -> None:
        if self.nodes.get(name, node) is not node:
            raise GraphError(f"Cannot rename {node.name!r} to {name!r}: that name is taken.")
        del self.nodes[node.name]
        self._former_names.setdefault(node.name, node)
        node.name = name
        self.nodes[name] = node

    def rename_all(self, names: Mapping[Node, str]) -> None:
        """Renames many nodes at once, so they may trade names. Their order stays."""
        renamed = {names.get(node, node.name): node for node in self.nodes.values()}
        if len(renamed) < len(self.nodes):
            raise GraphError("Cannot rename the nodes: two would have the same name.")
        for node, name in names.items():
            self._former_names.setdefault(node.name, node)
            node.name = name
        self.nodes = renamed

    def remove(self, nodes: Iterable[Node]) -> None:
        """Removes nodes, and control edges from them. No other node may read their values."""
        doomed = dict.fromkeys(nodes)
        for node in doomed:
            for value in node._outputs.values():
                for reader, _ in value.uses:
                    if reader not in doomed:
                        raise GraphError(f"Cannot remove {node.name!r}: {reader.name!r} reads it.")
        for node in doomed:
            self._unlink(node)

    def _unlink(self, node: Node) -> None:
        if node.control_users:
            node.hand_over_control_users(())
        if node._control_inputs:
            node.set_control_inputs(())
        node.set_inputs(())
        del self.nodes[node.name]

    def discard(self, nodes: Iterable[Node]) -> None:
        """Removes those nodes that nothing uses, then their producers likewise.

        Placeholders, and ops that have state or are not registered, stay. Waiting for a constant
        is no use of it: the waiting passes to what the constant waits for.
        """
        stack = list(nodes)
        while stack:
            node = stack.pop()
            if node.is_read or node not in self or not attributes.is_stateless(node.op):
                continue
            if not node.control_users or node.constant_source():
                producers = node.producers
                node.hand_over_control_users(producers)
                self._unlink(node)
                stack += producers

    def prune(self, keep: Iterable[Node] = ()) -> None:
        """Removes every node that neither an output nor a node in `keep` needs."""
        needed = reachable([self.sink, *keep], lambda node: node.producers)
        self.remove([node for node in self.nodes.values() if node not in needed])

    def sorted_nodes(self) -> list[Node]:
        """Returns the nodes in execution order. A loop's back edge is the only cycle allowed."""
        return execution_order(self.nodes.values())

    def to_graph_def(self, nodes: Iterable[Node] | None = None) -> GraphDef:
        """Writes the nodes (by default all, in the order they were added) to a new GraphDef."""
        graph_def = GraphDef()
        if self.library.ByteSize():
            graph_def.library.CopyFrom(self.library)
        if self.versions.ByteSize():
            graph_def.versions.CopyFrom(self.versions)
        for node in self.nodes.values() if nodes is None else nodes:
            proto = graph_def.node.add()
            node.write(proto)
            if node.has_attr("_class"):
                self._update_colocation(proto)
        return graph_def

    def _update_colocation(self, proto: NodeDef) -> None:
        """Follows renames and removals: TensorFlow refuses colocation with a missing node."""
        groups = []
        for group in attributes.decode(proto.attr["_class"]):
            name = group.removeprefix("loc:@")
            renamed = self._former_names.get(name)
            if renamed is not None and renamed in self:
                groups.append(f"loc:@{renamed.name}")
            elif name in self.nodes:
                groups.append(group)
        del proto.attr["_class"]
        if groups:
            proto.attr["_class"].CopyFrom(attributes.encode(groups))

    def copy(self) -> Graph:
        """Returns a graph that can be edited apart from this one. They share their weights."""
        other = Graph(GraphDef(library=self.library, versions=self.versions))
        twins = {node: other.add_copy(node, node.name, ()) for node in self.nodes.values()}
        other._former_names = {k: twins[n] for k, n in self._former_names.items() if n in twins}
        for node, twin in (*twins.items(), (self.sink, other.sink)):
            twin.set_inputs(twins[value.node].output(value.index) for value in node.inputs)
            twin.add_control_inputs(twins[control] for control in node._control_inputs)
            twin.specs = node.specs
        return other


def reachable(start: Iterable[_T], step: Callable[[_T], Iterable[_T]]) -> dict[_T, None]:
    """Returns `start` and all that repeated `step`s lead to, as an ordered set."""
    found = dict.fromkeys(start)
    stack = list(found)
    while stack:
        for node in step(stack.pop()):
            if node not in found:
                found[node] = None
                stack.append(node)
    return found


def execution_order(nodes: Iterable[Node]) -> list[Node]:
    """Sorts nodes so that producers come first, moving as few as it can."""
    placed = dict.fromkeys(nodes, False)
    order: list[Node] = []
    path: dict[Node, Iterator[Node]] = {}
    for root in placed:
        if placed[root]:
            continue
        producers = root.producers
        if all(map(placed.get, producers)):  # Most graphs are nearly in order already.
            placed[root] = True
            order.append(root)
            continue
        path[root] = iter(producers)
        while path:
            node = next(reversed(path))
            for producer in path[node]:
                if placed.get(producer, True) or _is_back_edge(producer, node):
                    continue
                if producer in path:
                    raise GraphError(
                        f"The graph has a cycle through {producer.name!r} and {node.name!r} that "
                        "is not a while loop. Remove one of its edges."
                    )
                path[producer] = iter(producer.producers)
                break
            else:
                path.popitem()
                placed[node] = True
                order.append(node)
    return order


def _is_back_edge(producer: Node, consumer: Node) -> bool:
    return producer.op.endswith("NextIteration") and consumer.op.endswith("Merge")
