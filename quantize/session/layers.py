"""Groups a network's TensorFlow ops into layers, and says which results have range variables.

This is the checkpoint format, so it reads the script's own ops and never the plan. Changing a
table here renames variables, and changing a lowering rule or a pass does not.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

import tensorflow as tf

from graph_transforms import affine
from graph_transforms.graph import Node, Value, execution_order
from graph_transforms.patterns import Pattern, constant
from quantize.session.branches import obstacle_to_editing
from quantize.session.network import CONVOLUTIONS, PRODUCTS, RELUS, Network

# The kinds of layer that are not named after an op.
LINEAR, PASSAGE, KEEPS_RANGE, OPAQUE = "linear", "passage", "keeps range", "opaque"
_SCALE_AND_SHIFT = "depthwise_conv_2d"


def _table(**ops_by_kind: str) -> dict[str, str]:
    return {op: kind for kind, ops in ops_by_kind.items() for op in ops.split()}


_PASSAGES = frozenset({"Identity", "IdentityN", "StopGradient", "Snapshot", "CheckNumerics"})
MOVES = _PASSAGES | {"Reshape", "Squeeze", "ExpandDims", "Transpose", "BatchToSpaceND"}
# Their results lie within their input's range, or within one that the function fixes.
_BOUNDED_NAMES = """
    AvgPool AvgPool3D BroadcastTo DepthToSpace EnsureShape ExtractImagePatches
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars LogSoftmax Max MaxPool MaxPool3D Min MirrorPad
    Pad PreventGradient Relu Relu6 ResizeBilinear ResizeNearestNeighbor ReverseSequence ReverseV2
    Roll Sigmoid Slice Softmax SpaceToBatchND SpaceToDepth Split SplitV StridedSlice Tanh Tile
    TopKV2 Unpack
"""
_BOUNDED = MOVES | set(_BOUNDED_NAMES.split())
# These choose among their operands, so only a stored operand can widen the range.
_SELECTIONS = _table(
    concatenation="Concat ConcatV2",
    maximum="Maximum ClipByValue",
    minimum="Minimum",
    pack="Pack",
    padv2="PadV2",
    select_v2="Select SelectV2",
)
_GATHERS = _table(gather="Gather GatherV2 ResourceGather", gather_nd="GatherNd")
_ARITHMETIC = _table(
    add="Add AddV2 BiasAdd BiasAddV1", sub="Sub", mul="Mul MulNoNan Neg Div DivNoNan RealDiv"
)
_FUNCTIONS = _table(
    abs="Abs",
    elu="Elu",
    exp="Exp",
    leaky_relu="LeakyRelu",
    log="Log",
    lookup="Atan Ceil Cos Erf Erfc Expm1 Floor Log1p Pow Round Selu Sign Sin Softplus Softsign",
    mul="Inv Reciprocal Sqrt Square",
    rsqrt="Rsqrt",
)
_OTHERS = _table(
    add="AddN",
    batch_matmul=" ".join(PRODUCTS),
    cumsum="Cumsum",
    mean="Mean",
    mul="Cumprod LRN Prod",
    select_v2="MatrixBandPart OneHot",
    sum="Sum",
)
_KINDS = _ARITHMETIC | _FUNCTIONS | _OTHERS
_ELEMENTWISE = {*_ARITHMETIC, *_FUNCTIONS, *RELUS, "Sigmoid", "Tanh", "Maximum", "Minimum"}
_CLIP = Pattern("Maximum", Pattern("Minimum", "x", constant("high")), constant("low"))
_CLIPS: dict[object, str] = {(0, 1): "relu_0_to_1", (-1, 1): "relu_n1_to_1", (0, 6): KEEPS_RANGE}
_MASK = 500.0  # A larger constant masks logits, and is no bias or scale.
_MAX_FUNCTION_OPS = 16


@dataclasses.dataclass(eq=False)
class Layer:
    """An op, with the bias, batch norm and ReLU that follow it alone."""

    kind: str
    nodes: list[Node]
    inputs: list[Value]  # Those that depend on the data.

    @property
    def output(self) -> Value:
        return self.nodes[-1].output()

    @property
    def outputs(self) -> list[Value]:
        return self.nodes[-1].used_outputs or [self.output]

    @property
    def is_activated(self) -> bool:
        return len(self.nodes) > 1 and self.nodes[-1].op in RELUS

    @property
    def is_join(self) -> bool:
        """Says whether it is a sum or product of two activations."""
        return self.kind in ("add", "mul") and len(set(self.inputs)) == 2

    def results(self) -> Iterator[Value]:
        """Yields the output, and the values that only moves and a ReLU set apart from it."""
        for node in reversed(self.nodes):
            yield node.output()
            if node.op not in MOVES | RELUS:
                return


def find_layers(network: Network, nodes: Collection[Node]) -> list[Layer]:
    """Returns the layers of a part of the network, in execution order."""
    return _Grouping(network, nodes).layers()


class _Grouping:
    def __init__(self, network: Network, nodes: Collection[Node]) -> None:
        self._network = network
        self._order = {node: i for i, node in enumerate(execution_order(nodes))}
        self._inputs = set(network.inputs(self._order))
        self._taken: set[Node] = set()

    def layers(self) -> list[Layer]:
        functions = {}
        for root in reversed(self._order):
            if root not in self._taken and (function := self._function(root)):
                functions[root] = function
                self._taken.update(function.nodes)
        found = []
        for node in self._order:
            if node in functions or node not in self._taken:
                found.append(functions.get(node) or self._layer(node))
                self._taken.update(found[-1].nodes)
        return found

    def _data(self, node: Node) -> list[Value]:
        return [x for x in node.inputs if x.node in self._order or x in self._inputs]

    def _readers(self, value: Value) -> list[Node]:
        return [node for node in value.consumers if node in self._network.nodes]

    def _layer(self, node: Node) -> Layer:
        data = self._data(node)
        kind, nodes = self._kind(node, data), [node]
        if kind == LINEAR:
            is_swapped = node.op in PRODUCTS and node.inputs[0] not in data
            axis = -2 if is_swapped else affine.channel_axis(node, len(node.output().shape or ()))
            nodes = self._with_links(node, None if node.op == "Einsum" else axis)
        elif len(data) == 1 and (axes := self._link_axes(node, data[0])) is not None:
            nodes = self._with_links(node, min(axes, default=-1))
            links = [link for link in nodes if link.op not in MOVES | RELUS]
            if len(links) > 1 or self._scales_channels(node):
                kind = _SCALE_AND_SHIFT
        if node.op in _ARITHMETIC and kind not in (_SCALE_AND_SHIFT, OPAQUE):
            nodes = self._with_relu([node], _PASSAGES)
        return Layer(kind, nodes, data)

    def _kind(self, node: Node, data: list[Value]) -> str:
        if obstacle_to_editing(node, self._network.layers) or not data:
            return OPAQUE
        stored = [x for x in node.inputs if x not in data and x.dtype == tf.float32]
        is_dense = node.op in PRODUCTS and any(
            len(x.shape or ()) == 2 or node.op == "Einsum" for x in stored
        )
        if node.op in CONVOLUTIONS or is_dense:
            return LINEAR
        if node.op in _SELECTIONS:
            return _SELECTIONS[node.op] if stored else KEEPS_RANGE
        if node.op in _GATHERS:
            return KEEPS_RANGE if node.inputs[0] in data else _GATHERS[node.op]
        if node.op == "AvgPool" and tuple(node.attr("ksize")[1:3]) == (data[0].shape or ())[1:3]:
            return "mean" if (node.output().shape or ())[1:3] == (1, 1) else KEEPS_RANGE
        if node.op == "Cast" and node.output().dtype == tf.float32 != data[0].dtype:
            return {tf.bool: "select_v2", tf.uint8: KEEPS_RANGE}.get(data[0].dtype, OPAQUE)
        if node.op == "SquaredDifference":
            is_variance = any(n.op in ("Mean", "Sum") for n in self._readers(node.output()))
            return "mul" if is_variance else "squared_difference"
        if node.op == "Pow" and _number(node.inputs[1]) == 2:
            return "mul"
        if node.op in _BOUNDED or node.op == "Cast" or node.output().dtype != tf.float32:
            return PASSAGE if node.op in _PASSAGES else KEEPS_RANGE
        return _KINDS.get(node.op, OPAQUE)

    def _link_axes(self, node: Node, x: Value) -> set[int] | None:
        """Returns the axes along which a node scales or shifts `x` by stored numbers, or None."""
        if node.op not in affine.LINK_OPS - _PASSAGES or self._data(node) != [x]:
            return None
        if node.op not in _ARITHMETIC or "BiasAdd" in node.op:
            return {affine.channel_axis(node, len(x.shape or ()))}
        operands = [value for value in node.inputs if value is not x]
        numbers = (y.constant for y in operands if y.constant is not None)
        is_mask = any(abs(y).max() > _MASK and (y.max() <= 0 or node.op == "Mul") for y in numbers)
        if is_mask or ("Div" in node.op and node.inputs[0] is not x):
            return None
        shapes = [(None, None) if y.shape is None else y.shape for y in operands]
        return {axis for s in shapes for axis, size in enumerate(s, -len(s)) if size != 1}

    def _scales_channels(self, node: Node) -> bool:
        operands = (x for x in node.inputs if x not in self._data(node))
        is_shift = _ARITHMETIC.get(node.op) in ("add", "sub")
        return not is_shift and any(set(x.shape or ()) - {1} for x in operands)

    def _followers(self, node: Node) -> Iterator[Node]:
        """Yields the chain of nodes that each alone read the one before."""
        while len(readers := self._readers(node.output())) == 1:
            if (node := readers[0]) not in self._order or node in self._taken:
                return
            yield node

    def _with_links(self, first: Node, axis: int | None) -> list[Node]:
        """Takes in what scales and shifts each channel. An axis of None is any."""
        nodes, count = [first], 1
        for node in self._followers(first):
            axes = self._link_axes(node, nodes[-1].output())
            if axes is not None and (
                first.op == "Einsum" or axes <= {axis or min(axes, default=0)}
            ):
                count = len(nodes) + 1
            elif node.op not in MOVES:
                break
            elif node.op not in _PASSAGES:
                axis = None
            nodes.append(node)
        return self._with_relu(nodes[:count], MOVES)

    def _with_relu(self, nodes: list[Node], passed: Collection[str]) -> list[Node]:
        following = []
        for node in self._followers(nodes[-1]):
            following.append(node)
            if node.op not in passed:
                break
        return nodes + following if following and following[-1].op in RELUS else nodes

    def _function(self, root: Node) -> Layer | None:
        """Finds an activation that is written as arithmetic: one tensor forks and is joined."""
        if clip := _CLIP.match(root):
            kind = _CLIPS.get((_number(clip["low"]), _number(clip["high"])))
            is_whole = self._readers(clip.nodes[1].output()) == [root]
            if kind and is_whole and clip.nodes[1] in self._order:
                return Layer(kind, list(clip.nodes[::-1]), self._data(clip.nodes[1]))
        nodes: list[Node] = []
        frontier = {root.output()}
        while frontier and len(nodes) < _MAX_FUNCTION_OPS:
            value = max(frontier, key=lambda x: self._order.get(x.node, -1))
            node, data, has_forked = value.node, self._data(value.node), len(frontier) > 1
            is_shared = nodes and not set(self._readers(value)) <= set(nodes)
            if node not in self._order or is_shared or node.op not in _ELEMENTWISE:
                return None
            # Only a scale may follow the join, as hard-swish's sixth does.
            is_scale = _ARITHMETIC.get(node.op) == "mul" and not self._scales_channels(node)
            if not (has_forked or len(data) == 2 or is_scale):
                return None
            nodes.insert(0, node)
            frontier = frontier - {value} | set(data)
            if has_forked and len(frontier) == 1:
                kind = self._function_kind(nodes)
                return Layer(kind, nodes, list(frontier)) if kind else None
        return None

    def _function_kind(self, nodes: list[Node]) -> str | None:
        ops = {node.op for node in nodes} - _ARITHMETIC.keys()
        if "Relu6" in ops:
            return "hard_swish"
        if not ops <= {"Abs", "Relu", "Maximum", "Minimum"}:
            return "lookup"
        stored = (x for node in nodes for x in node.inputs if x not in self._data(node))
        return None if not ops else "prelu" if None in map(_number, stored) else "leaky_relu"


def _number(value: Value) -> float | None:
    array = value.constant
    return array.item() if array is not None and array.size == 1 else None
