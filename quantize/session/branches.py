"""Finds the `tf.cond`s that tell training from inference, and takes their inference side."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import attributes, control_flow, importing
from graph_transforms.affine import FUSED_BATCH_NORMS
from graph_transforms.graph import Graph, Node, Value, execution_order
from quantize.input_to_ops import LiveNode, Slot
from quantize.passes.lowering.region import is_random
from quantize.sources.stateless import ASSIGNMENTS
from quantize.tf_internals import control_context

_FLAGS = frozenset({"Placeholder", "PlaceholderWithDefault", "VariableV2", "VarHandleOp"})
_FORWARDS = frozenset({"Identity", "Squeeze", "Cast", "ReadVariableOp"})
_IFS = ("If", "StatelessIf")


@dataclasses.dataclass
class Branching:
    """One `tf.cond`."""

    predicate: tf.Tensor
    slots: list[Slot]  # Where it reads the predicate.
    results: list[str]  # The nodes that give its results.
    sides: tuple[list[Node], list[Node]]  # The nodes on its false side, and on its true side.
    trains_when: bool = True
    operands: list[Node] = dataclasses.field(default_factory=list)  # What it reads from outside.
    readers: list[Node] = dataclasses.field(default_factory=list)  # What reads its results.
    reads_mean: bool = False  # Whether it is given a batch's statistic.

    def holds_statistics(self, after_layers: Container[Node]) -> bool:
        """Says whether it is batch norm's, and neither dropout's nor the input pipeline's."""
        side = self.sides[self.trains_when]
        is_inside = self.reads_mean or any(node in after_layers for node in self.operands)
        is_fused = any(node.op in FUSED_BATCH_NORMS for node in side)
        return (is_fused or is_inside) and not any(map(is_random, side))


def is_conditional(node: Node) -> bool:
    """Says whether a node has no tensor that the rest of the live graph could read."""
    return not isinstance(node, LiveNode) or control_context(node.operation) is not None


def is_in_loop(node: Node) -> bool:
    context = control_context(node.operation) if isinstance(node, LiveNode) else None
    return context is not None and context.GetWhileContext() is not None


def obstacle_to_editing(node: Node, linear_ops: Container[Node]) -> str | None:
    """Says why a node must stay float, whatever kernels there are."""
    is_junction = node.op in ("Exit", "Merge", "Switch")
    if is_junction or is_in_loop(node) or (is_conditional(node) and node in linear_ops):
        return "it lies in a loop or branch, which cannot be edited in place"
    if any(value.shape is None for value in node.inputs[:1] + node.used_outputs[:1]):
        return "its rank is unknown; give the input a shape with `set_shape`"
    return None


def take_inference_sides(view: Graph) -> list[Branching]:
    """Edits a private view, and returns the conds that were resolved.

    What a cond gives comes from a `Surfaced` node, which knows its live tensor.
    """
    conds = _find(view)
    roots = [_root(view.nodes[cond.slots[0][0].name].inputs[0]) for cond in conds]
    votes: dict[Value, int] = collections.defaultdict(int)
    for cond, root in zip(conds, roots):
        votes[root] += _trains(cond.sides[True]) - _trains(cond.sides[False])
    resolved = []
    for cond, root in zip(conds, roots):
        if votes[root] or _depends_on_flag(root):
            cond.trains_when = votes[root] >= 0 if votes[root] else root.node.op != "LogicalNot"
            resolved.append(cond)
    if not resolved:
        return []
    for cond in resolved:
        cond.readers = [reader for name in cond.results for reader in view.nodes[name].consumers]
        cond.reads_mean = any(map(_is_mean, cond.operands))
        value = view.add_constant("inference", np.array(not cond.trains_when))
        for op, slot in cond.slots:
            view.nodes[op.name].set_input(slot, value)
    for node in view:
        if node.op == "ReadVariableOp" or not node.control_inputs:
            continue
        # An update that ran in training must not take its waiting reader down with it.
        node.set_control_inputs(n for n in node.control_inputs if n.op not in ASSIGNMENTS)
    control_flow.drop_dead_branches(view)
    _infer_inlined(view)
    for cond in resolved:
        for result in filter(None, map(view.nodes.get, cond.results)):
            _surface(view, result)
    return resolved


def _find(view: Graph) -> list[Branching]:
    conds: list[Branching] = []
    by_predicate: dict[str, Branching] = {}
    bodies = {function.signature.name: function for function in view.library.function}
    for node in view:
        assert isinstance(node, LiveNode)
        op, context = node.operation, control_context(node.operation)
        if node.op in _IFS and context is None:
            sides = (
                _body(bodies, node.attr("else_branch")),
                _body(bodies, node.attr("then_branch")),
            )
            conds.append(Branching(op.inputs[0], [(op, 0)], [node.name], sides))
            conds[-1].operands = node.producers
        elif context is not None and context.IsCondContext() and context.outer_context is None:
            if context.pred.name not in by_predicate:
                slots = [
                    (context.pred.op, 0),
                    *((context.pivot.op.inputs[0].op, i) for i in (0, 1)),
                ]
                by_predicate[context.pred.name] = Branching(
                    context.pred.op.inputs[0], slots, [], ([], [])
                )
            cond = by_predicate[context.pred.name]
            cond.sides[context.branch].append(node)
            cond.operands += node.producers[:1] if node.op == "Switch" else ()
            merges = (n.name for n in node.consumers if n.op == "Merge" and not is_conditional(n))
            cond.results += [name for name in merges if name not in cond.results]
    return [*conds, *by_predicate.values()]


def _body(bodies: dict[str, Any], name: str) -> list[Node]:
    return [Node(proto.name, proto.op, proto) for proto in bodies[name].node_def]


def _root(value: Value) -> Value:
    while value.node.op in _FORWARDS:
        value = value.node.inputs[0]
    return value


def _is_mean(node: Node) -> bool:
    while node.op in ("Squeeze", "Reshape", "Identity", "Cast", "Maximum", "Sub"):
        node = node.inputs[0].node
    return node.op == "Mean"


def _depends_on_flag(root: Value) -> bool:
    return (_root(root.node.inputs[0]) if root.node.op == "LogicalNot" else root).node.op in _FLAGS


def _trains(side: Iterable[Node]) -> bool:
    return any(
        is_random(node)
        or node.op in ASSIGNMENTS
        or (node.op in FUSED_BATCH_NORMS and node.attr("is_training"))
        for node in side
    )


def _infer_inlined(view: Graph) -> None:
    """Gives types and shapes to the nodes that came out of a branch's function."""
    inlined: dict[Node, None] = {}
    for node in execution_order(n for n in view if not isinstance(n, LiveNode)):
        handle = _root(node.output()).node if node.op == "ReadVariableOp" else None
        if handle and handle.op == "VarHandleOp":
            node.specs = [(handle.attr("dtype"), handle.attr("shape"))]
        elif attributes.op_def(node.op):
            inlined[node] = None
    outer = {
        value: (value.dtype or tf.float32, value.shape)
        for node in inlined
        for value in node.inputs
        if value.node not in inlined
    }
    imported, _ = importing.import_nodes(view, list(inlined), outer)
    for node in inlined:
        tensors = imported.get_operation_by_name(node.name).outputs
        node.specs = [(t.dtype.base_dtype, attributes.shape_tuple(t.shape)) for t in tensors]


def _surface(view: Graph, result: Node) -> None:
    """Ties the last ops of the taken side to the live tensors that leave the cond."""
    assert isinstance(result, LiveNode)
    if result.op not in ("Identity", "IdentityN"):
        return
    for inner, tensor in zip(list(result.inputs), result.operation.outputs):
        while inner.node.op in ("Identity", "IdentityN") and is_conditional(inner.node):
            inner = inner.node.inputs[inner.index]
        result.output(tensor.value_index).replace_uses(inner)
        if is_conditional(inner.node) and inner.index == 0 and tensor.dtype == tf.float32:
            inner.replace_uses(Surfaced(inner.node, tensor, view).output())


class Surfaced(Node):
    """An op of a branch, whose value leaves the live cond as `tensor`."""

    __slots__ = ("tensor",)

    def __init__(self, inner: Node, tensor: tf.Tensor, view: Graph) -> None:
        super().__init__(view.unique_name(f"{tensor.op.name}/taken"), inner.op)
        for name in inner.attr_names:
            self.set_attr(name, inner.raw_attr(name))
        self.set_inputs(inner.inputs)
        self.specs = [(tensor.dtype.base_dtype, inner.output().shape)]
        self.tensor = tensor
        view.nodes[self.name] = self
