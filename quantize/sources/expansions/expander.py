"""Puts the result of a Python function of TensorFlow ops in the place of a node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import attributes
from graph_transforms.affine import SHAPE_READERS
from graph_transforms.graph import Graph, Node, Value, reachable
from graph_transforms.shapes import infer

Rule = Callable[[Node, "Expander"], None]
_MAX_COPIED = 1024  # A function sees the values of constants up to this size.


class Unexpandable(Exception):
    """A rule does not apply. Its node stays, and is refused or left in float."""


def rules(ops: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(ops.split("|"), rule)


def constant(value: Value) -> np.ndarray:
    if (array := value.constant) is None:
        raise Unexpandable
    return array


def known(size: int | None) -> int:
    if size is None:
        raise Unexpandable
    return size


def sizes(x: tf.Tensor) -> list[Any]:
    """Returns a tensor's sizes: numbers, and scalar tensors for those that are open."""
    if x.shape.rank is None:
        raise Unexpandable
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def pad_axis(x: tf.Tensor, axis: int, before: int, after: int) -> tf.Tensor:
    amounts = np.zeros((x.shape.rank, 2), np.int32)
    amounts[axis] = before, after
    return tf.pad(x, amounts) if amounts.any() else x


def fit_last_axis(x: tf.Tensor, size: int) -> tf.Tensor:
    """Cuts the last axis to a size, or pads it with zeros."""
    missing = size - known(x.shape[-1])
    return x[..., :size] if missing < 0 else pad_axis(x, -1, 0, missing)


class Expander:
    """One sweep over a graph. Shapes are inferred only once a rule needs them."""

    def __init__(self, graph: Graph, inputs: Sequence[Node]) -> None:
        self.graph, self._inputs = graph, inputs
        self.cache: dict[Any, Any] = {}  # For what rules learn in this sweep.
        self._has_shapes = self._is_changed = False

    def run(self, by_op: Mapping[str, Rule]) -> bool:
        """Offers each node that depends on the data to its rule. Says whether any was replaced."""
        count = len(self.graph)
        for node in self.graph.sorted_nodes():
            if node.op in by_op and node.is_read and node in self._varying:
                try:
                    by_op[node.op](node, self)
                except Unexpandable:
                    continue
        if self._has_shapes or len(self.graph) != count:
            self.graph.prune()
            for node in self.graph:
                node.specs = ()
        return self._is_changed

    @functools.cached_property
    def _varying(self) -> dict[Node, None]:
        return reachable(
            self._inputs, lambda node: [n for n in node.consumers if n.op not in SHAPE_READERS]
        )

    def varies(self, value: Value) -> bool:
        return value.node in self._varying

    def shape(self, value: Value) -> attributes.Shape:
        if not self._has_shapes:
            infer(self.graph)
            self._has_shapes = True
        if value.shape is None:
            raise Unexpandable
        return value.shape

    def adopt(self, node: Node) -> Value:
        """Takes note of a new node, and returns its first output."""
        if node.op not in SHAPE_READERS and any(map(self.varies, node.inputs)):
            self._varying[node] = None
        return node.output()

    def build(self, near: Node, function: Callable[..., Any], *values: Value | None) -> Any:
        """Adds the ops that a function applies to values, and returns its nest of results."""
        made: dict[str, Value] = {}

        def stand_in(value: Value) -> tf.Tensor:
            shape, array = self.shape(value), value.constant
            is_small = array is not None and array.size <= _MAX_COPIED
            x = tf.constant(array) if is_small else tf.compat.v1.placeholder(value.dtype, shape)
            made[x.name] = value
            return x

        with tf.Graph().as_default() as scratch:
            results = function(*(value and stand_in(value) for value in values))
        for op in scratch.get_operations()[len(made) :]:
            template, inputs = (
                Node(op.name, op.type, op.node_def),
                [made[x.name] for x in op.inputs],
            )
            node = self.graph.add_copy(template, f"{near.name}/{op.name}", inputs)
            node.specs = [(y.dtype, attributes.shape_tuple(y.shape)) for y in op.outputs]
            self.adopt(node)
            made.update((y.name, node.output(i)) for i, y in enumerate(op.outputs))
        return tf.nest.map_structure(lambda y: y if y is None else made[y.name], results)

    def replace(self, old: Value, new: Value) -> None:
        old.replace_uses(new)
        self._is_changed = True

    def rewrite(self, node: Node, function: Callable[..., Any], *values: Value | None) -> None:
        """Replaces a node's outputs by a function of some values: by default, of its inputs."""
        results = self.build(node, function, *(values or node.inputs))
        for index, result in enumerate(tf.nest.flatten(results)):
            self.replace(node.output(index), result)
