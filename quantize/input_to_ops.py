"""The graph view of a live `tf.Graph`, and the one place that edits such a graph."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from graph_transforms.attributes import AttrValue, Shape, shape_tuple
from graph_transforms.graph import Graph, Node, Value
from quantize import tf_internals

Slot = tuple[tf.Operation, int]


class LiveNode(Node):
    """A node that reads its attributes, types and shapes from a `tf.Operation`.

    `specs`, once set, come before the operation's own.
    """

    __slots__ = ("_shapes", "operation")

    def __init__(self, operation: tf.Operation) -> None:
        super().__init__(operation.name, operation.type)
        self.operation = operation
        self._shapes: dict[int, Shape | None] = {}

    def _borrowed_attrs(self) -> Mapping[str, AttrValue]:
        if self._proto is None and self.op == self.operation.type:
            self._proto = self.operation.node_def
        return super()._borrowed_attrs()

    def output_shape(self, index: int) -> Shape | None:
        if self.specs:
            return super().output_shape(index)
        if index not in self._shapes:
            self._shapes[index] = shape_tuple(self.operation.outputs[index].shape)
        return self._shapes[index]

    def output_dtype(self, index: int) -> tf.DType | None:
        if self.specs:
            return super().output_dtype(index)
        return self.operation.outputs[index].dtype.base_dtype

    def output_constant(self, index: int) -> np.ndarray | None:
        array = super().output_constant(index)
        tensor = self.operation.outputs[index]
        if array is None and tensor.dtype.is_integer:
            # Nothing folds a live graph, so axes and paddings may still be arithmetic.
            array = tf.get_static_value(tensor)
        return None if array is None else np.asarray(array)


def upstream_view(op: tf.Operation, depth: int) -> Node:
    """Returns an op as a node, linked to what it now reads up to `depth` edges away."""
    node_of = functools.cache(LiveNode)
    level = {op}
    for _ in range(depth):
        for reader in level:
            node_of(reader).set_inputs(node_of(x.op).output(x.value_index) for x in reader.inputs)
        level = {x.op for reader in level for x in reader.inputs}
    return node_of(op)


class InputToOps:
    """Says which ops read a tensor or an op, in a `tf.Graph` or a `FuncGraph`.

    It follows ops that are added later, and edits made through `reroute`. Rewiring done by other
    means is not seen.
    """

    def __init__(self, graph: tf.Graph) -> None:
        self.graph = graph
        self._view = Graph()
        self._version: int | None = None
        self._stale: list[tf.Operation] = []

    @property
    def view(self) -> Graph:
        """The graph as `graph_transforms` sees it. Read it; edit through `reroute`."""
        if self._version != self.graph.version:
            self._version = self.graph.version
            known = self._view.nodes
            added = [LiveNode(op) for op in self.graph.get_operations() if op.name not in known]
            known.update((node.name, node) for node in added)
            # A loop's Merge gets its back edge only after the body is built.
            self._stale += [
                reader
                for node in added
                if node.op.endswith("NextIteration")
                for reader in node.operation.outputs[0].consumers()
            ]
            self._stale += [node.operation for node in added]
        for op in self._stale:
            self._read_edges(op)
        self._stale.clear()
        return self._view

    def _read_edges(self, op: tf.Operation) -> None:
        nodes = self._view.nodes
        nodes[op.name].set_inputs(nodes[t.op.name].output(t.value_index) for t in op.inputs)
        nodes[op.name].set_control_inputs(nodes[c.name] for c in op.control_inputs)

    def value(self, tensor: tf.Tensor) -> Value:
        """Returns the view's value for a tensor."""
        return self._node(tensor.op).output(tensor.value_index)

    def _node(self, op: tf.Operation) -> Node:
        if op.graph is not self.graph:
            raise ValueError(f"Op {op.name!r} belongs to another graph than this InputToOps.")
        return self.view.nodes[op.name]

    def _operation(self, node: Node) -> tf.Operation:
        assert isinstance(node, LiveNode)
        return node.operation

    def ConsumerOperations(self, producer_op: tf.Operation) -> set[tf.Operation]:
        """Returns the ops that read any output of an op. Control edges do not count."""
        return {self._operation(node) for node in self._node(producer_op).consumers}

    def consumers(self, tensor: tf.Tensor) -> list[tf.Operation]:
        """Returns the ops that read one tensor, each once."""
        return [self._operation(node) for node in self.value(tensor).consumers]

    def uses(self, tensor: tf.Tensor) -> list[Slot]:
        """Returns each (op, input slot) that reads a tensor."""
        return [(self._operation(use.node), use.slot) for use in self.value(tensor).uses]

    def make_wait(self, op: tf.Operation, earlier: Iterable[tf.Operation]) -> None:
        """Makes an op run only after some others, in place."""
        tf_internals.add_control_inputs(op, earlier)
        if op.name in self._view.nodes:
            self._stale.append(op)

    def reroute(self, uses: Iterable[Slot], tensor: tf.Tensor) -> None:
        """Makes each (op, input slot) read `tensor`, in place.

        Collect the uses before building what replaces them, or the new ops would feed themselves.
        """
        for op, slot in uses:
            tf_internals.set_input(op, slot, tensor)
            # The view catches up on the next query; walking the graph here would be quadratic.
            if op.name in self._view.nodes:
                self._stale.append(op)
