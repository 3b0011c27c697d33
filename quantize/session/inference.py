"""A private view of a live graph, edited into what it computes at inference."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from graph_transforms import attributes
from graph_transforms.affine import FUSED_BATCH_NORMS
from graph_transforms.attributes import Shape
from graph_transforms.graph import Graph, Node, Value, execution_order, reachable
from graph_transforms.patterns import OneOf, Pattern
from quantize.input_to_ops import InputToOps, LiveNode
from quantize.session import branches
from quantize.session.branches import Surfaced, is_conditional
from quantize.session.records import Record
from quantize.sources.stateless import ASSIGNMENTS, VARIABLE_OPS
from quantize.tf_internals import function_library

_UNIFORM = Pattern("RandomUniform|StatelessRandomUniform|StatelessRandomUniformV2")
_DRAW = OneOf(_UNIFORM, Pattern("Add|AddV2", Pattern("Mul", _UNIFORM, "width"), "least"))
_KEPT = OneOf(
    Pattern("GreaterEqual|Greater|Less", _DRAW, "rate"),
    Pattern("Floor", Pattern("Add|AddV2", _DRAW, "rate")),
)
_MASK = OneOf(_KEPT, Pattern("Cast", _KEPT))
_SCALED = Pattern("RealDiv|Div|Mul", "x", "keep", ordered=True)
_DROPOUT = OneOf(
    Pattern("Mul", _SCALED, _MASK),
    Pattern("Select|SelectV2", _MASK, _SCALED, "zero"),
    Pattern("RealDiv|Div", Pattern("Mul", "x", _MASK), "keep"),
)
# `tf.nn.moments` corrects a variance for rounding, and keeps it from going below zero.
_REFINEMENTS = Pattern("Sub", Pattern("Mean"), Pattern("Square")), Pattern("Maximum", "x", "zero")
# What lies between a batch's statistic and the assignment to its moving average.
_UPDATING = frozenset(
    {"Squeeze", "Reshape", "Identity", "Cast", "Sub", "Mul", "Add", "AddV2", "RealDiv"}
)


@dataclasses.dataclass(frozen=True)
class Statistic:
    """A batch's mean or variance, and the node of the variable that averages it."""

    batch: tf.Tensor
    moving: Value


def without_edits(graph: tf.Graph, records: Iterable[Record]) -> Graph:
    """Returns a private view of a graph as it was before it was quantized."""
    view = InputToOps(graph).view
    view.library.function.extend(function_library(graph))
    view.versions.CopyFrom(graph.graph_def_versions)
    for record in reversed(list(records)):
        for name, slot, tensor in reversed(record.edits):
            view.node(name).set_input(slot, view.value(tensor))
    return view


class Inference:
    """Takes the inference side of conds, skips dropout, and reads moving statistics."""

    def __init__(self, graph: tf.Graph, view: Graph) -> None:
        self.graph = graph
        self.view = view
        self.conds = branches.take_inference_sides(view)
        self.dropouts: set[str] = set()  # The names of the nodes that are skipped.
        self.statistics: list[Statistic] = []
        self.fused_norms: list[LiveNode] = []  # Those that used the batch's statistics.
        self._edited = [reader for cond in self.conds for reader in cond.readers]
        self._built: dict[Node, tf.Operation] = {}
        for node in view:
            if node.op in FUSED_BATCH_NORMS and node.attr("is_training"):
                self._freeze_fused(node)
            elif node.op == "Mean":
                self._freeze_statistic(node.output())
            elif node.op == "IdentityN" and node.used_outputs == [node.output()]:
                # A custom gradient, as `tf.nn.silu` has, passes its arguments along unread.
                node.become("Identity", node.inputs[:1], T=node.output().dtype)
        draws = (node for node in view if node.op in (_UNIFORM.ops or ()))
        for node in [n for draw in draws for n in _within(draw, steps=6)]:
            if match := _DROPOUT.match(node):
                self.dropouts.update(inner.name for inner in match.nodes)
                node.become("Identity", [match["x"]], T=match["x"].dtype)
        self._changed = reachable(self._edited, lambda node: node.consumers)

    def _freeze_fused(self, node: Node) -> None:
        given = node.inputs[3:]
        averages = [self._average_of(node.output(index), node.inputs[0].shape) for index in (1, 2)]
        if node.attr("exponential_avg_factor") == 1:
            if averages[0] is None or averages[1] is None:
                return
            given = [averages[0], averages[1]]
        node.set_inputs([*node.inputs[:3], *given])
        node.set_attr("is_training", False)
        for index, moving in enumerate(given, 1):
            node.output(index).replace_uses(moving)
        self._edited.append(node)
        if isinstance(node, LiveNode) and not is_conditional(node):
            self.fused_norms.append(node)
            self.statistics += map(Statistic, node.operation.outputs[1:3], given)

    def _freeze_statistic(self, value: Value) -> None:
        axes, size = value.node.inputs[1].constant, value.node.inputs[0].shape
        if axes is None or 0 not in axes or not value.shape:
            return
        for refinement in _REFINEMENTS:
            value = next((n.output() for n in value.consumers if refinement.match(n)), value)
        if (moving := self._average_of(value, size)) is None:
            return
        if value.shape != moving.shape:
            sizes = self.view.add_constant("sizes", np.array(value.shape, np.int32))
            name = f"{moving.node.name}/reshaped"
            moving = self.view.add("Reshape", name, [moving, sizes], T=value.dtype).output()
            moving.node.specs = [(value.dtype, value.shape)]
        if not is_conditional(value.node):
            self.statistics.append(Statistic(self.tensor(value.name), moving))
        self._edited += value.consumers
        value.replace_uses(moving)

    def _average_of(self, statistic: Value, size: Shape | None) -> Value | None:
        """Returns a read of the variable that averages a statistic of data of the given size."""
        found = reachable(
            (node for node in statistic.consumers if _updates(node, size)),
            lambda node: [n for n in node.consumers if _updates(n, size)],
        )
        targets = (variable_behind(node.inputs[0]) for node in found if node.op in ASSIGNMENTS)
        # A debiased average keeps helpers under the variable's own name.
        variable = min(filter(None, targets), key=lambda node: len(node.name), default=None)
        if variable is None:
            return None
        dtype, shape = variable.attr("dtype"), variable.attr("shape")
        op, key = ("ReadVariableOp", "dtype") if variable.op == "VarHandleOp" else ("Identity", "T")
        read = self.view.add(op, f"{variable.name}/moving", [variable.output()], **{key: dtype})
        read.specs = [(dtype, shape)]
        return read.output()

    def tensor(self, name: str) -> tf.Tensor:
        """Returns the live tensor that stands where a value of the view does."""
        node = self.view.value(name).node
        return node.tensor if isinstance(node, Surfaced) else self.graph.get_tensor_by_name(name)

    def is_live(self, name: str) -> bool:
        """Says whether a value of the view has a tensor that a quantizer could follow."""
        node = self.view.value(name).node
        return isinstance(node, Surfaced) or not is_conditional(node)

    def read(self, name: str) -> tf.Tensor:
        """Returns a tensor that computes a parameter as at inference, adding ops if need be."""

        def missing(nodes: Iterable[Node]) -> list[Node]:
            return [n for n in nodes if n not in self._built and self._differs(n)]

        value = self.view.value(name)
        needed = reachable(missing([value.node]), lambda n: missing(x.node for x in n.inputs))
        for node in execution_order(needed):
            self._built[node] = self.build(node, list(map(self._built_tensor, node.inputs)))
        return self._built_tensor(value)

    def _differs(self, node: Node) -> bool:
        return is_conditional(node) or node in self._changed

    def _built_tensor(self, value: Value) -> tf.Tensor:
        op = self._built.get(value.node) or self.graph.get_operation_by_name(value.node.name)
        return op.outputs[value.index]

    def build(self, node: Node, inputs: list[tf.Tensor]) -> tf.Operation:
        """Adds an op like a node of the view to the live graph."""
        op = "Identity" if node.op == "RefIdentity" else node.op
        known = {attr.name for attr in getattr(attributes.op_def(op), "attr", ())}
        attrs = {name: node.raw_attr(name) for name in node.attr_names if name in known}
        return self.graph.create_op(op, inputs, attrs=attrs)


def _updates(node: Node, data_shape: Shape | None) -> bool:
    """Says whether a node may be part of an update. What is as large as the data is not."""
    return node.op in ASSIGNMENTS or (node.op in _UPDATING and node.output().shape != data_shape)


def _within(node: Node, steps: int) -> dict[Node, None]:
    found, level = {}, [node]
    for _ in range(steps):
        level = list(dict.fromkeys(reader for n in level for reader in n.consumers))
        found.update(dict.fromkeys(level))
    return found


def variable_behind(value: Value) -> Node | None:
    """Returns the variable that a value is a handle to, or a read of."""
    node = value.node
    while node.op in ("Identity", "RefIdentity", "ReadVariableOp", "Switch", "RefSwitch"):
        node = node.inputs[0].node
    return node if node.op in VARIABLE_OPS else None
