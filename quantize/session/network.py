"""Finds the network in a script's graph: what lies between the input pipeline and the loss.

It runs from the first layers with trained weights to the last. Those ends do not move when an
eval graph gains preprocessing or a Softmax, so both graphs get the same range variables.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Container, Iterable

import tensorflow as tf

from graph_transforms import affine, attributes
from graph_transforms.graph import Graph, Node, Value, reachable
from quantize.sources.source import is_entry
from quantize.sources.stateless import VARIABLE_OPS

# For each linear op, the slots of its data and its weights.
CONVOLUTIONS = {
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), (0, 1)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), (2, 1)),
}
PRODUCTS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"})
_READS = frozenset({"ReadVariableOp", "ResourceGather", "VariableShape"})
_JOINS = frozenset({"Add", "AddV2", "Mul"})
_MOVES = frozenset({"Reshape", "Squeeze", "BatchToSpaceND", "Transpose"})
RELUS = frozenset({"Relu", "Relu6"})
# What may lie between a last layer and the residual sum or gate that it feeds.
_BEFORE_A_JOIN = frozenset(
    {*_MOVES, *RELUS, *_JOINS, *affine.FUSED_BATCH_NORMS, "Identity", "BiasAdd", "LeakyRelu"}
    | {"Sigmoid", "Tanh", "MaxPool", "AvgPool", "Pad", "ConcatV2", "DepthToSpace"}
    | {"ResizeBilinear", "ResizeNearestNeighbor"}
)


class Kind(enum.IntEnum):
    CONSTANT = 0
    WEIGHT = 1
    DATA = 2


class Network:
    """`nodes` are the network's own. `outputs` are the values at which it ends."""

    def __init__(self, view: Graph, hidden: Container[str]) -> None:
        """`hidden` names the nodes that earlier rewrites added."""
        self._hidden = hidden
        self.kinds: dict[Node, Kind] = {}
        self.layers: dict[Node, int] = {}  # Each linear op with trained weights, and its data slot.
        order = [node for node in view.sorted_nodes() if node.name not in hidden]
        for node in order:
            self.kinds[node] = self._classify(node)
        self.after = reachable(self.layers, self._readers)
        self.nodes = self._upstream(self.layers)
        self.outputs: list[Value] = []
        for layer in self.layers:
            if not any(reader in self.nodes for reader in self._readers(layer)):
                self._extend(layer)
        for layer, slot in self.layers.items():
            # These are part of a dilated or one-dimensional convolution.
            while (node := layer.inputs[slot].node).op in ("SpaceToBatchND", "ExpandDims"):
                self.nodes[node] = None
                layer, slot = node, 0
        self._add_last_joins(order)

    def _classify(self, node: Node) -> Kind:
        if node.op in VARIABLE_OPS:
            return Kind.WEIGHT
        if node.op in affine.SHAPE_READERS or node.op == "Const":
            return Kind.CONSTANT
        kinds = [self.kinds.get(value.node, Kind.DATA) for value in node.inputs]
        slots = CONVOLUTIONS.get(node.op)
        if node.op in PRODUCTS and len(kinds) == 2 and kinds.count(Kind.WEIGHT) == 1:
            slots = (0, 1) if kinds[1] == Kind.WEIGHT else (1, 0)
        if slots and kinds[slots[1]] == Kind.WEIGHT:
            self.layers[node] = slots[0]
            return Kind.DATA
        is_source = is_entry(node) or node.op == "PlaceholderWithDefault"
        if is_source or not (node.op in _READS or attributes.is_stateless(node.op)):
            return Kind.DATA
        return max(kinds, default=Kind.CONSTANT)

    def _readers(self, node: Node) -> list[Node]:
        readers = (reader for reader in node.consumers if reader.name not in self._hidden)
        return [reader for reader in readers if reader.op not in affine.SHAPE_READERS]

    def _upstream(self, nodes: Iterable[Node], known: Collection[Node] = ()) -> dict[Node, None]:
        def producers(node: Node) -> list[Node]:
            return [v.node for v in node.inputs if v.node in self.after and v.node not in known]

        return reachable(nodes, producers)

    def _extend(self, node: Node) -> None:
        """Takes in the bias, batch norm and activation after a last layer, and ends there."""
        passed: list[Node] = []
        last = node
        while following := self._next(node, is_first=node in self.layers or bool(passed)):
            passed.append(node := following)
            if node.op not in _MOVES or node.op == "BatchToSpaceND":
                self.nodes.update(dict.fromkeys(passed))
                last, passed = node, []
            if node.op in RELUS:
                break
        self.outputs.append(last.output())

    def _next(self, node: Node, is_first: bool) -> Node | None:
        value = node.output()
        readers = [n for n in self._readers(node) if value in n.inputs and "Summary" not in n.op]
        for reader in readers:
            others = [x for x in reader.inputs if x is not value]
            kinds = {self.kinds.get(x.node, Kind.WEIGHT) for x in others}
            is_link = reader.op in affine.LINK_OPS and max(kinds, default=None) == Kind.WEIGHT
            if is_link and reader.op not in ("Identity", "Neg"):
                return reader
        relus = [reader for reader in readers if reader.op in RELUS]
        # Statistics for a summary may read it too, but so may a loss, which must see no ReLU.
        if len(relus) == 1 and not any("CrossEntropy" in reader.op for reader in readers):
            return relus[0]
        if len(readers) == 1 and readers[0].op in ("Identity", *(_MOVES if is_first else ())):
            return readers[0]
        return None

    def _add_last_joins(self, order: list[Node]) -> None:
        """Takes in the sums and gates of the network's own tensors that follow its last layers."""
        inputs = {value.node for value in self.inputs(self.nodes)}
        near: set[Node] = set()
        for node in order:
            if node in self.nodes or node not in self.after or node.op not in _BEFORE_A_JOIN:
                continue
            data = {
                x.node
                for x in node.inputs
                if x.node in inputs or self.kinds.get(x.node) == Kind.DATA
            }
            if not all(n in self.nodes or n in near or n in inputs for n in data):
                continue
            near.add(node)
            if node.op in _JOINS and len(data) == 2 and len(node.output().shape or ()) > 1:
                self.nodes.update(self._upstream([node], self.nodes))
                self._extend(node)

    def inputs(self, nodes: Collection[Node]) -> list[Value]:
        """Returns the data that some of the network's nodes read from the other nodes."""
        found = (
            value
            for node in nodes
            for slot, value in enumerate(node.inputs)
            if value.node not in nodes and (self._is_data(value) or self._leads(node, slot))
        )
        return list(dict.fromkeys(found))

    def _leads(self, node: Node, slot: int) -> bool:
        is_preparing = node.op in ("SpaceToBatchND", "ExpandDims") and node not in self.after
        return slot == (0 if is_preparing else self.layers.get(node))

    def _is_data(self, value: Value) -> bool:
        """Sizes, rates and flags that are fed do not count."""
        if self.kinds.get(value.node) != Kind.DATA:
            return False
        if value.node in self.after:
            return True
        least_rank = 1 if value.dtype == tf.float32 else 2
        return value.shape is None or len(value.shape) >= least_rank

    def ends(self, nodes: Collection[Node]) -> tuple[list[Value], list[Value]]:
        """Returns the inputs and outputs of a part of the network."""
        last = set(self.outputs)
        outputs = []
        for value in (value for node in nodes for value in node.used_outputs or [node.output()]):
            readers = [reader for reader in value.consumers if reader in self.nodes]
            if any(n not in nodes for n in readers) or (value in last and not readers):
                outputs.append(value)
        return self.inputs(nodes), outputs

    def give_ranks(self) -> None:
        """Gives a first layer's input the rank that the layer needs, where it declares none."""
        for layer, slot in self.layers.items():
            value, rank = layer.inputs[slot], len(layer.output().shape or ())
            weights = layer.inputs[1].shape
            if value.shape is None and rank and weights and slot == 0:
                shape: list[int | None] = [None] * rank
                if layer.op not in PRODUCTS:
                    shape[affine.channel_axis(layer, rank)] = weights[-2]
                count = max(y.index for y in value.node.used_outputs) + 1
                value.node.specs = [
                    (y.dtype, tuple(shape) if y is value else y.shape)
                    for y in map(value.node.output, range(count))
                ]
