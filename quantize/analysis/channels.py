"""Finds the tensors whose channels can be rescaled without changing what the model computes."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable

from graph_transforms.graph import Graph, Node, reachable
from quantize.ir.expressions import Expr, call
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.ir.program import Program
from quantize.kernels import KERNELS, kernels_where

RESHAPES = kernels_where(lambda kernel: kernel.only_reshapes) | {"QUANTIZE"}
_ACTIVATIONS = (None, "RELU", "RELU6")
_DROPOUT_OPS = frozenset({"Identity", "Mul", "RealDiv", "Select", "SelectV2"})
_SHAPE_OPS = frozenset({"Shape", "Size", "Rank", "ZerosLike", "OnesLike"})


@dataclasses.dataclass
class Space:
    """Tensors that must be rescaled together, and the weights on both sides that undo it."""

    tensors: list[Tensor]
    producers: list[Op]
    consumers: list[Op]

    @property
    def channels(self) -> int:
        """A flattened tensor repeats the channels of the one that it came from."""
        return math.gcd(*(tensor.shape[-1] or 1 for tensor in self.tensors))


def weight_users(plan: Plan) -> dict[Expr, list[Op]]:
    users = collections.defaultdict(list)
    for op in plan.ops:
        if KERNELS[op.kernel].weights and isinstance(op.inputs[1], Expr):
            users[op.inputs[1]].append(op)
    return users


def sole_users(plan: Plan) -> set[Op]:
    """Returns the ops with weights that no other op reads, not even as a tied embedding."""
    tables = {
        call("transpose", x) for op in plan.ops if op.kernel == "GATHER" for x in op.expressions
    }
    return {ops[0] for w, ops in weight_users(plan).items() if len(ops) == 1 and w not in tables}


def _carried(op: Op) -> list[Tensor]:
    """Returns the inputs whose scales the op's output takes on."""
    y = op.outputs[0]
    if not y.is_real or not y.shape or op.activation not in _ACTIVATIONS:
        return []
    alike = [x for x in op.tensors if x.is_real and x.shape[-1:] == y.shape[-1:]]
    if op.kernel in RESHAPES:
        return [x for x in op.tensors[:1] if x.shape]
    if KERNELS[op.kernel].commutes_with_scale:  # RELU6 does while nothing more reaches 6.
        return [x for x in alike if x == op.inputs[0]]
    if KERNELS[op.kernel].reduces and getattr(op.inputs[1], "op", None) == "literal":
        return [] if op.tensors[0].rank - 1 in op.inputs[1].payload[2] else alike  # type: ignore[union-attr]
    if op.kernel in ("ADD", "SUB"):
        return alike if len(alike) == 2 else []
    if op.kernel == "MUL" and op.inputs[0] != op.inputs[1]:
        return [x for x in alike if x.shape == y.shape][:1]
    return []


def find_spaces(plan: Plan, pinned: Collection[str]) -> list[Space]:
    """Returns the spaces in the order of their first tensors. None has a `pinned` tensor."""
    adjustable = sole_users(plan)
    blocked = {*plan.inputs, *plan.outputs}
    links: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
    producers: dict[Tensor, Op] = {}
    consumers: dict[Tensor, list[Op]] = collections.defaultdict(list)
    for op in plan.ops:
        if op in adjustable:
            consumers[op.tensors[0]].append(op)
            producers[op.outputs[0]] = op
            blocked.update(() if op.activation in _ACTIVATIONS else op.outputs)
            continue
        carried = _carried(op)
        blocked.update(x for x in op.tensors if x not in carried)
        blocked.update(() if carried else op.outputs)
        for x in carried:
            links[x].append(op.outputs[0])
            links[op.outputs[0]].append(x)

    spaces, seen = [], set()
    for first in producers:
        if first in seen:
            continue
        tensors = [first]
        seen.add(first)
        for tensor in tensors:
            new = [other for other in dict.fromkeys(links[tensor]) if other not in seen]
            seen.update(new)
            tensors += new
        if not any(t in blocked or t.name in pinned or plan.range_of(t).fixed for t in tensors):
            made = [producers[t] for t in tensors if t in producers]
            spaces.append(Space(tensors, made, [s for t in tensors for s in consumers[t]]))
    return [space for space in spaces if space.channels > 1 and space.consumers]


def read_in_training(program: Program, plan: Plan) -> tuple[set[str], set[str]]:
    """Returns the plan's tensors that dropout reads, and those that other training ops read.

    Dropout does not mind a channel's scale. Noise and losses do.
    """
    training = program.training
    if not (training.detours or training.losses or training.updates):
        return set(), set()
    graph = Graph(program.graph_def)
    names = {t.name for t in plan.inputs} | {y.name for s in plan.ops for y in s.outputs}
    places = {node: i for i, node in enumerate(graph)}
    folded_into = {name: op for op in plan.ops for name in op.nodes}

    def sources(roots: Iterable[str]) -> tuple[list[Node], set[str]]:
        """Walks back to the plan's tensors, and returns the nodes passed and those tensors."""
        values = [graph.value(name) for name in roots]

        def inputs(node: Node) -> list[Node]:
            is_blind = node.op in _SHAPE_OPS
            return [] if is_blind else [x.node for x in node.inputs if x.name not in names]

        nodes = list(reachable([v.node for v in values if v.name not in names], inputs))
        values += [x for node in nodes if node.op not in _SHAPE_OPS for x in node.inputs]
        return nodes, {value.name for value in values} & names

    dropped: set[str] = set()
    pinned = sources([*training.losses, *training.updates.values()])[1]
    for identity, result in training.detours.items():
        nodes, read = sources([result])
        start = graph.value(identity).node.inputs[0]
        after = {start.node}
        for node in sorted(nodes, key=places.__getitem__):
            if node.op not in _SHAPE_OPS and not after.isdisjoint(node.producers):
                after.add(node)
        after.remove(start.node)
        if op := folded_into.get(identity):
            read.update(y.name for y in op.outputs)
        (dropped if all(node.op in _DROPOUT_OPS for node in after) else pinned).update(read)
    return dropped, pinned
