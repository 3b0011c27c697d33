"""Finds the tensors whose channels can be rescaled without changing what the model computes."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Set

from graph_transforms.graph import Graph, Node, reachable
from quantize.ir.expressions import Expr, call
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.ir.program import Program
from quantize.kernels import KERNELS, kernels_where

RESHAPES = kernels_where(lambda kernel: kernel.only_reshapes) | {"QUANTIZE"}
_ACTIVATIONS = (None, "RELU", "RELU6")
_DROPOUT_OPS = frozenset({"Identity", "Mul", "RealDiv", "Select", "SelectV2"})
_SHAPE_OPS = frozenset({"Shape", "Size", "Rank", "ZerosLike", "OnesLike"})


@dataclasses.dataclass(eq=False)
class Space:
    """Tensors that must be rescaled together, and the ops around them that make up for it.

    Weights do that for free. Anything else takes an op of its own, a bridge.
    """

    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    producers: list[Op] = dataclasses.field(default_factory=list)  # With weights.
    carriers: list[Op] = dataclasses.field(default_factory=list)  # They pass the scales on.
    consumers: list[Op] = dataclasses.field(default_factory=list)  # With weights.
    # Bridges: tensors that carriers need scaled, and tensors that some readers need unscaled.
    entries: dict[Tensor, list[Op]] = dataclasses.field(default_factory=dict)
    exits: dict[Tensor, list[Op]] = dataclasses.field(default_factory=dict)
    # Producers whose results are concatenated: the joined tensor, and their channels of it.
    parts: dict[Op, tuple[Tensor, slice]] = dataclasses.field(default_factory=dict)

    @property
    def channels(self) -> int:
        """A flattened tensor repeats the channels of the one that it came from."""
        return math.gcd(*(tensor.shape[-1] or 1 for tensor in self.tensors))


def weight_users(graph: LoweredGraph) -> dict[Expr, list[Op]]:
    """Returns the ops that read each set of weights that calibration may change."""
    users = collections.defaultdict(list)
    for op in graph.ops:
        if KERNELS[op.kernel].weights and isinstance(op.inputs[1], Expr) and not op.is_exact:
            users[op.inputs[1]].append(op)
    return users


def sole_users(graph: LoweredGraph) -> set[Op]:
    """Returns the ops with weights that no other op reads, not even as a tied embedding."""
    tables = {
        call("transpose", x) for op in graph.ops if op.kernel == "GATHER" for x in op.expressions
    }
    return {ops[0] for w, ops in weight_users(graph).items() if len(ops) == 1 and w not in tables}


def excitation(op: Op) -> tuple[Tensor, Tensor] | None:
    """Returns the value and the gate of a product with one gate for each channel of an image."""
    if op.kernel == "MUL" and len(op.tensors) == 2 and (y := op.outputs[0]).is_real and y.rank > 2:
        for x, gate in (op.tensors, op.tensors[::-1]):
            is_gate = gate.shape[1:] == (*[1] * (y.rank - 2), y.shape[-1] or 0)
            if is_gate and x.shape == y.shape != gate.shape:
                return x, gate
    return None


def _carried(op: Op, graph: LoweredGraph, gated: Collection[str]) -> list[Tensor]:
    """Returns the inputs that must have the scales of the op's output, if it can pass scales on."""
    kernel, y = KERNELS[op.kernel], op.outputs[0]
    if not y.is_real or not y.shape or op.activation not in _ACTIVATIONS:
        return []
    reals = [x for x in dict.fromkeys(op.tensors) if x.is_real and x.shape]
    alike = [x for x in reals if x.shape[-1] == y.shape[-1]]
    if kernel.only_reshapes:
        return reals[:1]
    if op.kernel == "TRANSPOSE" and getattr(op.inputs[1], "op", None) == "literal":
        return reals if op.expressions[0].payload[2][-1] == y.rank - 1 else []
    if kernel.commutes_with_scale or op.kernel in gated:
        return [x for x in alike if x == op.inputs[0]]
    if kernel.reduces and getattr(op.inputs[1], "op", None) == "literal":
        return [] if op.tensors[0].rank - 1 in op.inputs[1].payload[2] else alike  # type: ignore[union-attr]
    if op.kernel in ("ADD", "SUB") and alike and all(x.shape for x in op.tensors):
        return reals
    if op.kernel == "MUL" and op.inputs[0] != op.inputs[1]:
        values = (x for x in alike if x.shape == y.shape)
        sources = ((x, graph.producers.get(x)) for x in values)
        return [x for x, source in sources if not (source and KERNELS[source.kernel].fixed)][:1]
    return []


def find_spaces(
    graph: LoweredGraph, pinned: Collection[str], gated: Collection[str], excited: Set[Op]
) -> list[Space]:
    """Returns the spaces in the order of execution. Outputs and `pinned` tensors stay outside.

    The `gated` kernels count as carriers, for they can be written as a value times its gate. The
    `excited` products count as layers, for a bridge on their small gates can take any factors.
    """
    adjustable, pinned = sole_users(graph) | excited, {*pinned, *(y.name for y in graph.outputs)}
    carried: dict[Op, list[Tensor]] = {}
    scalable: dict[Tensor, Op] = {}  # What weights can scale, at once or through carriers.
    links: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
    joins = {op: graph.before(op) for op in graph.ops if _joins(op, graph, adjustable, pinned)}
    joined = {layer for layers in joins.values() for layer in layers}
    for op in graph.ops:
        y = op.outputs[0]
        if y.name in pinned or not y.is_real or op in joined:
            continue
        is_layer = op in adjustable and op.tensors[0].is_real and op.activation in _ACTIVATIONS
        if is_layer or op in joins:
            scalable[y] = op
        elif _is_embedding_sum(op, graph):
            scalable[y], carried[op] = op, op.tensors
        elif inside := [
            x for x in _carried(op, graph, gated) if _has_channels_of(x, y, op) and x in scalable
        ]:
            scalable[y], carried[op] = op, _carried(op, graph, gated)
            links[y] += inside
            for x in inside:
                links[x].append(y)

    spaces: list[Space] = []
    homes: dict[Tensor, Space] = {}
    for y, op in scalable.items():
        if y not in homes:
            spaces.append(Space())
            homes.update(dict.fromkeys(reachable([y], links.__getitem__), spaces[-1]))
        space = homes[y]
        space.tensors.append(y)
        (space.carriers if op in carried else space.producers).extend(joins.get(op, [op]))
        start = 0
        for layer in joins.get(op, ()):
            stop = start + (layer.outputs[0].shape[-1] or 0)
            space.parts[layer], start = (y, slice(start, stop)), stop
        for x in carried.get(op, ()):
            if x not in links[y]:
                space.entries.setdefault(x, []).append(op)
        for reader in graph.readers.get(y, ()):
            if reader in adjustable:
                space.consumers.append(reader)
            elif y not in links[reader.outputs[0]]:
                space.exits.setdefault(y, []).append(reader)
    return [space for space in spaces if space.channels > 1]


def _joins(op: Op, graph: LoweredGraph, adjustable: Set[Op], pinned: Set[str]) -> bool:
    """Says whether an op puts side by side the channels of layers that nothing else reads."""
    y = op.outputs[0]
    if op.kernel != "CONCATENATION" or op.attrs["axis"] % y.rank != y.rank - 1 or y.name in pinned:
        return False
    layers = {
        layer
        for layer in graph.before(op)
        if layer in adjustable and KERNELS[layer.kernel].weights and layer.tensors[0].is_real
        if layer.activation in (None, "RELU") and layer.outputs[0].name not in pinned
        if graph.sole_reader(layer.outputs[0]) is op
    }
    return len(layers) == len(op.inputs)


def _is_embedding_sum(op: Op, graph: LoweredGraph) -> bool:
    """Says whether an op adds up what tables hold, as a transformer's first does."""

    def is_looked_up(x: Tensor) -> bool:
        while (source := graph.producers.get(x)) and KERNELS[source.kernel].only_reshapes:
            x = source.tensors[0]
        return source is not None and KERNELS[source.kernel].gathers

    is_alike = all(x.shape[-1:] == op.outputs[0].shape[-1:] != () for x in op.tensors)
    is_sum = op.kernel == "ADD" and not op.activation and bool(op.tensors) and is_alike
    return is_sum and all(map(is_looked_up, op.tensors))


def _has_channels_of(x: Tensor, y: Tensor, op: Op) -> bool:
    return KERNELS[op.kernel].only_reshapes or x.shape[-1] == y.shape[-1]


def read_in_training(program: Program, plan: LoweredGraph) -> tuple[set[str], set[str]]:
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
