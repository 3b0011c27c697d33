"""Nodes and values, with use lists that every edit keeps right.

A node borrows the NodeDef that it was loaded from and never changes it. Attributes are decoded on
request, so weights are not touched until a rule reads them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from graph_transforms import attributes
from graph_transforms.attributes import AttrValue, Shape
from graph_transforms.errors import GraphError

NodeDef: TypeAlias = tf.compat.v1.NodeDef

_REQUIRED: Any = object()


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
        "_control_inputs",
        "_outputs",
        "_proto",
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
        self._control_inputs: dict[Node, None] = {}
        self.control_users: dict[Node, None] = {}
        # Each output's (dtype, shape), once inferred.
        self.specs: Sequence[tuple[tf.DType | None, Shape | None]] = ()
        self._outputs: dict[int, Value] = {}
        self._proto = proto
        # An array stays undecoded until it is written; None marks a removed attribute.
        self._changed_attrs: dict[str, AttrValue | np.ndarray | None] = {}

    def output(self, index: int = 0) -> Value:
        """Returns the value at a port."""
        value = self._outputs.get(index)
        if value is None:
            value = self._outputs[index] = Value(self, index)
        return value

    @property
    def control_inputs(self) -> tuple[Node, ...]:
        return tuple(self._control_inputs)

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
        return [value.node for value in self.inputs] + [*self._control_inputs]

    def output_shape(self, index: int) -> Shape | None:
        if index < len(self.specs):
            return self.specs[index][1]
        source = self.constant_source()
        if source is None:
            return None
        stored = source._stored_attr("value")
        if stored is not None and not isinstance(stored, np.ndarray):
            return tuple([dim.size for dim in stored.tensor.tensor_shape.dim])
        return np.shape(source.attr("value"))

    def output_dtype(self, index: int) -> tf.DType | None:
        if index < len(self.specs):
            return self.specs[index][0]
        return self.attr("dtype") if self.op in ("Const", "Placeholder") else None

    def output_constant(self, index: int) -> np.ndarray | None:
        source = self.constant_source()
        return None if source is None else source.attr("value")

    def constant_source(self) -> Node | None:
        """Returns the Const that this node is, or that it passes on through Identity nodes."""
        node = self
        seen = set()
        while node.op == "Identity" and node.inputs and node not in seen:
            seen.add(node)
            node = node.inputs[0].node
        return node if node.op == "Const" else None

    def is_abridged_constant(self) -> bool:
        """Says whether this Const stores fewer numbers than it has elements."""
        stored = self._stored_attr("value")
        if stored is None or isinstance(stored, np.ndarray):
            return False
        return attributes.is_abridged(stored.tensor)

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
        wanted = list(nodes)
        for node in self._control_inputs:
            del node.control_users[self]
        self._control_inputs.clear()
        self.add_control_inputs(wanted)

    def add_control_inputs(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node is not self:
                self._control_inputs[node] = node.control_users[self] = None

    def hand_over_control_users(self, heirs: Sequence[Node]) -> None:
        """Makes the nodes that wait for this one wait for `heirs` instead."""
        users, self.control_users = self.control_users, {}
        for user in users:
            del user._control_inputs[self]
            user.add_control_inputs(heirs)

    def _borrowed_attrs(self) -> Mapping[str, AttrValue]:
        return self._proto.attr if self._proto is not None else {}

    def _stored_attr(self, name: str) -> AttrValue | np.ndarray | None:
        if name in self._changed_attrs:
            return self._changed_attrs[name]
        borrowed = self._borrowed_attrs()
        return borrowed[name] if name in borrowed else None  # noqa: SIM401 (`get` is slower)

    def has_attr(self, name: str) -> bool:
        if name in self._changed_attrs:
            return self._changed_attrs[name] is not None
        return name in self._borrowed_attrs()

    @property
    def attr_names(self) -> list[str]:
        """The names of the attributes that are set, sorted."""
        names = {*self._borrowed_attrs(), *self._changed_attrs}
        return sorted(name for name in names if self.has_attr(name))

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
            try:
                return stored if isinstance(stored, np.ndarray) else attributes.decode(stored)
            except GraphError as error:
                raise GraphError(f"Node {self.name!r}, {name!r}: {error}") from None
        if default is _REQUIRED:
            raise GraphError(f"Node {self.name!r} ({self.op}) lacks its attribute {name!r}.")
        return default

    def set_attr(self, name: str, value: Any) -> None:
        is_array = isinstance(value, np.ndarray)
        self._changed_attrs[name] = value if is_array else attributes.encode(value)

    def remove_attr(self, name: str) -> None:
        if self.has_attr(name):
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

    @property
    def is_used(self) -> bool:
        """Says whether a data edge, a control edge or a graph output leaves this node."""
        return bool(self.control_users) or self.is_read

    @property
    def is_read(self) -> bool:
        return any(value.uses for value in self._outputs.values())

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
        if self._control_inputs:
            proto.input.extend([f"^{node.name}" for node in self._control_inputs])

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"
