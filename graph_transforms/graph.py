"""The graph view: nodes and values with use lists that every edit keeps right.

A view borrows the NodeDefs that it was loaded from and never changes them. Attributes are decoded
on request, so weights are not touched until a rule reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graph_transforms import attributes
from graph_transforms.attributes import AttrValue, Shape
from graph_transforms.errors import GraphError, suggestion

GraphDef = tf.compat.v1.GraphDef
NodeDef = tf.compat.v1.NodeDef

CONTROL = -1  # The port in the parsed name of a control input.
_REQUIRED: Any = object()


def parse_input(name: str) -> tuple[str, int]:
    """Splits "node", "node:1" or "^node" into the node's name and a port."""
    if name.startswith("^"):
        return name[1:], CONTROL
    node, colon, port = name.rpartition(":")
    return (node, int(port)) if colon and port.isdecimal() else (name, 0)


class Use(NamedTuple):
    """One input slot of a consumer."""

    node: Node
    slot: int


class Value:
    """One output of a node."""

    __slots__ = ("index", "node", "uses")

    def __init__(self, node: Node, index: int) -> None:
        self.node = node
        self.index = index
        self.uses: dict[Use, None] = {}  # An ordered set.

    @property
    def name(self) -> str:
        """The tensor name, always with its port."""
        return f"{self.node.name}:{self.index}"

    @property
    def consumers(self) -> list[Node]:
        """The nodes that read this value, each once. A graph output shows as `Graph.sink`."""
        return list(dict.fromkeys(use.node for use in self.uses))

    @property
    def shape(self) -> Shape | None:
        """The static shape, or None where the rank is unknown or shapes were not inferred."""
        return self.node.output_shape(self.index)

    @property
    def dtype(self) -> tf.DType | None:
        """The element type, or None where types were not inferred."""
        return self.node.output_dtype(self.index)

    @property
    def constant(self) -> np.ndarray | None:
        """The array that this value always has, if it is a constant. Never change it."""
        return self.node.output_constant(self.index)

    def replace_uses(self, new: Value, uses: Iterable[Use] | None = None) -> None:
        """Makes consumers read `new`: the given uses, or all but those of `new`'s own node."""
        for use in list(self.uses if uses is None else uses):
            if use.node is not new.node:
                use.node.set_input(use.slot, new)

    def __repr__(self) -> str:
        return f"<{self.node.op} {self.name}>"


class Node:
    """One operation. Change `inputs` and `control_inputs` only through its methods."""

    __slots__ = (
        "_changed_attrs",
        "_outputs",
        "_proto",
        "control_inputs",
        "control_users",
        "device",
        "inputs",
        "name",
        "op",
        "specs",
    )

    def __init__(self, name: str, op: str, proto: NodeDef | None = None) -> None:
        self.name = name
        self.op = op
        self.device: str = proto.device if proto is not None else ""
        self.inputs: list[Value] = []
        self.control_inputs: tuple[Node, ...] = ()
        self.control_users: dict[Node, None] = {}
        # Each output's (dtype, shape), once inferred.
        self.specs: Sequence[tuple[tf.DType | None, Shape | None]] = ()
        self._outputs: dict[int, Value] = {}
        self._proto = proto
        # An array stays undecoded until it is written; None marks a removed attribute.
        self._changed_attrs: dict[str, AttrValue | np.ndarray | None] = {}

    def output(self, index: int = 0) -> Value:
        """Returns the value at a port."""
        if index not in self._outputs:
            self._outputs[index] = Value(self, index)
        return self._outputs[index]

    @property
    def used_outputs(self) -> list[Value]:
        """The outputs that something reads, by port."""
        return [value for _, value in sorted(self._outputs.items()) if value.uses]

    @property
    def consumers(self) -> list[Node]:
        """The nodes that read any output, each once."""
        return list(dict.fromkeys(use.node for value in self.used_outputs for use in value.uses))

    @property
    def producers(self) -> list[Node]:
        """The nodes behind the data inputs, then the control inputs."""
        return [*(value.node for value in self.inputs), *self.control_inputs]

    def output_shape(self, index: int) -> Shape | None:
        if index < len(self.specs):
            return self.specs[index][1]
        if self.op == "Const":
            stored = self._stored_attr("value")
            if isinstance(stored, AttrValue):
                return tuple(dim.size for dim in stored.tensor.tensor_shape.dim)
            return np.shape(self.attr("value"))
        return None

    def output_dtype(self, index: int) -> tf.DType | None:
        if index < len(self.specs):
            return self.specs[index][0]
        return self.attr("dtype") if self.op in ("Const", "Placeholder") else None

    def output_constant(self, index: int) -> np.ndarray | None:
        node = self
        seen = set()
        while node.op == "Identity" and node.inputs and node not in seen:
            seen.add(node)
            node = node.inputs[0].node
        return node.attr("value") if node.op == "Const" else None

    def set_input(self, slot: int, value: Value) -> None:
        use = Use(self, slot)
        del self.inputs[slot].uses[use]
        self.inputs[slot] = value
        value.uses[use] = None

    def set_inputs(self, values: Iterable[Value]) -> None:
        values = list(values)
        for slot, value in enumerate(self.inputs):
            del value.uses[Use(self, slot)]
        self.inputs = values
        for slot, value in enumerate(values):
            value.uses[Use(self, slot)] = None

    def set_control_inputs(self, nodes: Iterable[Node]) -> None:
        wanted = tuple(dict.fromkeys(node for node in nodes if node is not self))
        for node in self.control_inputs:
            del node.control_users[self]
        self.control_inputs = wanted
        for node in wanted:
            node.control_users[self] = None

    def _borrowed_attrs(self) -> Mapping[str, AttrValue]:
        return self._proto.attr if self._proto is not None else {}

    def _stored_attr(self, name: str) -> AttrValue | np.ndarray | None:
        if name in self._changed_attrs:
            return self._changed_attrs[name]
        return self._borrowed_attrs().get(name)

    @property
    def attr_names(self) -> list[str]:
        """The names of the attributes that are set, sorted."""
        names = {*self._borrowed_attrs(), *self._changed_attrs}
        return sorted(name for name in names if self._stored_attr(name) is not None)

    def raw_attr(self, name: str) -> AttrValue | None:
        """Returns an attribute's proto if it is set. Never change it."""
        stored = self._stored_attr(name)
        return attributes.encode(stored) if isinstance(stored, np.ndarray) else stored

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns an attribute as a Python value, or else the op's default, or else `default`."""
        stored = self._stored_attr(name)
        if stored is None:
            stored = attributes.default_attrs(self.op).get(name)
        if stored is not None:
            return stored if isinstance(stored, np.ndarray) else attributes.decode(stored)
        if default is _REQUIRED:
            raise GraphError(f"Node {self.name!r} ({self.op}) lacks its attribute {name!r}.")
        return default

    def set_attr(self, name: str, value: Any) -> None:
        is_array = isinstance(value, np.ndarray)
        self._changed_attrs[name] = value if is_array else attributes.encode(value)

    def remove_attr(self, name: str) -> None:
        self._changed_attrs[name] = None

    def become(self, op: str, inputs: Iterable[Value] = (), /, **attrs: Any) -> None:
        """Makes this another operation. Its name, device, readers and control edges stay."""
        self.op, self._proto, self._changed_attrs = op, None, {}
        self.set_inputs(inputs)
        for key, value in attrs.items():
            self.set_attr(key, value)

    def become_constant(self, array: np.ndarray) -> None:
        self.become("Const", dtype=attributes.dtype_of(array), value=array)
        self.specs = ()

    def add_control_inputs(self, nodes: Iterable[Node]) -> None:
        new = [n for n in dict.fromkeys(nodes) if n is not self and self not in n.control_users]
        self.control_inputs += tuple(new)
        for node in new:
            node.control_users[self] = None

    @property
    def is_used(self) -> bool:
        """Says whether a data edge, a control edge or a graph output leaves this node."""
        return bool(self.control_users) or any(value.uses for value in self._outputs.values())

    def write(self, proto: NodeDef) -> None:
        """Fills an empty NodeDef."""
        changed = self._changed_attrs
        if self._proto is not None and "value" not in changed:
            proto.CopyFrom(self._proto)
            del proto.input[:]
        else:  # Do not copy a weight only to overwrite it.
            for name, attr in self._borrowed_attrs().items():
                if name not in changed:
                    proto.attr[name].CopyFrom(attr)
        for name, stored in changed.items():
            if isinstance(stored, np.ndarray):
                attributes.write_tensor(stored, proto.attr[name].tensor)
            elif stored is not None:
                proto.attr[name].CopyFrom(stored)
            elif name in proto.attr:
                del proto.attr[name]
        proto.name, proto.op, proto.device = self.name, self.op, self.device
        proto.input.extend([v.name if v.index else v.node.name for v in self.inputs])
        proto.input.extend([f"^{node.name}" for node in self.control_inputs])

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"


class Graph:
    """A set of nodes. Its outputs are the inputs of `sink`, so they count as uses."""

    def __init__(self, graph_def: GraphDef | None = None, outputs: Iterable[str] = ()) -> None:
        self.nodes: dict[str, Node] = {}
        self.sink = Node("<outputs>", "<outputs>")
        self.library = GraphDef().library
        self.versions = GraphDef().versions
        self._name_counts: dict[str, int] = {}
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
            for text in proto.input:
                name, port = parse_input(text)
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
        node.name = name
        self.nodes[name] = node

    def remove(self, nodes: Iterable[Node]) -> None:
        """Removes nodes, and control edges from them. No other node may read their values."""
        doomed = dict.fromkeys(nodes)
        for node in doomed:
            for reader in node.consumers:
                if reader not in doomed:
                    raise GraphError(f"Cannot remove {node.name!r}: {reader.name!r} reads it.")
        waiting = {user: None for node in doomed for user in node.control_users}
        for user in waiting:
            user.set_control_inputs(n for n in user.control_inputs if n not in doomed)
        for node in doomed:
            node.set_inputs(())
            node.set_control_inputs(())
            del self.nodes[node.name]

    def discard(self, nodes: Iterable[Node]) -> None:
        """Removes those nodes that nothing uses, then their producers likewise.

        Placeholders, and ops that have state or are not registered, stay.
        """
        stack = list(nodes)
        while stack:
            node = stack.pop()
            if node in self and not node.is_used and attributes.is_stateless(node.op):
                stack += node.producers
                self.remove([node])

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
            node.write(graph_def.node.add())
        return graph_def


def reachable(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    """Returns `start` and every node that repeated `step`s lead to, as an ordered set."""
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
        if not placed[root]:
            path[root] = iter(root.producers)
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
